"""Entry point for launchers: `accelerate launch train.py --config opsd.yaml`."""

import sys

from opsd.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
