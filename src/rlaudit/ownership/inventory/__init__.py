"""The inventory of a folder: every policy's safety, and the families that their weights form."""
