"""Many audits from one file, corrected for being many."""
