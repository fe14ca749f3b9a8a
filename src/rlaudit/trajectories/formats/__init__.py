"""The readers, with one module for each format. None runs code that a file names."""
