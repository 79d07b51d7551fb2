"""One module for each file format, which splits, reads and writes it."""
