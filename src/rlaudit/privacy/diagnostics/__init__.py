"""The measurements behind the privacy audit's input checks and its positive control."""
