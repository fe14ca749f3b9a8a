"""The text of each kind of result. `reports/view.py` says how to add one."""
