"""`python -m rlaudit`."""

from rlaudit.cli.main import main

main()
