"""One module for each file format, which sections, reads and writes it."""
