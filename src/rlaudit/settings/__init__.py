"""Each audit's settings, declared once for Python, the command line, audit.toml and the manual."""
