"""The figure of each kind of result, as SVG. No text from a user or a file is drawn.

A module is named for a result's `audit` or `kind`, and has a function `picture(result)`.
"""
