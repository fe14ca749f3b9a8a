"""Scores that tell members from others. None of them sees who is a member."""
