"""The entry point of `python -m opsd`."""

from opsd.cli import main

main()
