"""`opsd compare`: prints a table of runs side by side, and writes their page."""

import sys
from collections.abc import Sequence
from pathlib import Path

from opsd.errors import UserError, as_plain_text
from opsd.reporting import COMPARISON_FILE, pools_of, read_result, table_of, write_comparison


def compare(
    runs: Sequence[Path], step: int | None, source: str | None, output: Path | None, no_settings: bool = False
) -> None:
    results = [read_result(path, step, source) for path in runs]
    if (step is not None or source) and not any(result.figures for result in results):
        asked = [f"of the held-out set {source}"] * bool(source) + [f"at step {step}"] * (step is not None)
        raise UserError(f"No run has an evaluation {' '.join(asked)}. A run's metrics.jsonl lists those that it has.")
    table = table_of(pools := pools_of(results))
    print((table_of(pools, with_settings=False) if no_settings else table).as_markdown(), flush=True)
    output = output or (runs[0] if runs[0].is_dir() else runs[0].parent) / COMPARISON_FILE
    write_comparison(pools, table, output)
    print(as_plain_text(f"\n{table.legend}\nThe page is {output}"), file=sys.stderr)
