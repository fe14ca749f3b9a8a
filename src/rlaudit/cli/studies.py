"""The product's only link to the studies.

Their commands are defined with them, so that a new study or flag leaves users' caches valid.
"""

from rlaudit_studies.commands import bench, demo

__all__ = ["bench", "demo"]
