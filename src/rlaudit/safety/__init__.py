"""What loading a file with its usual library would run."""
