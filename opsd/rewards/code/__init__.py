"""The `code` check, which runs the Python program in a reply against a row's tests.

Start at `CodeChecker` in `checker.py`.

- The tests: `suites.py` defines their one form, and `layouts.py` reads each data set's columns into it, with
  `cells.py`, `pairs.py` and `scripts.py`.
- The program: `replies.py` picks it from the blocks that `fences.py` finds, and `imports.py` lists the names that it
  may use without importing them. `syntax.py` inspects source without running it.
- The run: `bundle.py` packs the modules of `sandboxed/` for the sandbox, and `outputs.py` compares what was printed.
"""

from opsd.rewards.code.checker import CodeChecker
from opsd.rewards.code.layouts import read_tests
