"""Writes the game's rows, and runs an opsd command on its recipe.

From the checkout: python -m examples.feeding train. Further arguments are settings, as in --train.steps 10.
"""

import sys
from pathlib import Path

from examples.feeding.rows import write_sets
from opsd.cli import main

RECIPE = Path(__file__).with_name("recipe.yaml")
ROWS = Path("runs/feeding_rows")  # where the recipe looks for them

write_sets(ROWS)
main([*sys.argv[1:], f"--config={RECIPE}"])
