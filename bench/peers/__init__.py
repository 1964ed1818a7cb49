"""One program per peer. Each trains the jobs named on its command line."""
