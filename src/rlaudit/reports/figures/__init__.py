"""The figure of each kind of result, as SVG.

A module is named for a result's `audit` or `kind`, and has a function `picture(result)`. Pass
text from a user or a file through `one_line`, and draw it with `parse_math=False`.
"""
