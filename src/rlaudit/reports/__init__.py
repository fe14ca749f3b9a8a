"""Results as terminal text and as one self-contained HTML page."""
