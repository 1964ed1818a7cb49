"""From users' files to repeatable batches."""
