"""One reader a file. None runs code that a file names."""
