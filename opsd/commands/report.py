"""`opsd report`: writes the HTML page of one run or several, and prints its path."""

from collections.abc import Sequence
from pathlib import Path

from opsd.errors import as_plain_text
from opsd.reporting import write_report


def report(runs: Sequence[Path], output: Path | None) -> None:
    """Write the HTML report of `runs` to `output`, or into the first run's folder, and print its path."""
    path = write_report(runs, output)
    print(as_plain_text(str(path)))
