"""From text files to repeatable batches."""
