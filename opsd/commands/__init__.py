"""One file for each `opsd` command. `cli.py` imports a file when its command runs, and calls its namesake function."""
