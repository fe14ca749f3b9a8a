"""Membership inference attacks. None of them sees the membership labels."""
