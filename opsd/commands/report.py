"""`opsd report`: writes the HTML page of one run or several, and prints its path."""

from collections.abc import Sequence
from pathlib import Path

from opsd.errors import as_plain_text
from opsd.reporting import write_report


def report(runs: Sequence[Path], output: Path | None) -> None:
    print(as_plain_text(str(write_report(runs, output))))
