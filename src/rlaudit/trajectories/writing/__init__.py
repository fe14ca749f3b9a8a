"""Writing a copy of a data set in its own format, with other actions and nothing else changed."""
