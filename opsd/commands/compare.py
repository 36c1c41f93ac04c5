"""`opsd compare`: prints a table of runs side by side, and writes their page."""

import sys
from collections.abc import Sequence
from pathlib import Path

from opsd.errors import UserError, as_plain_text
from opsd.reporting import COMPARISON_FILE, build_comparison_table, group_into_pools, read_evaluation, write_comparison


def compare(
    runs: Sequence[Path], step: int | None, source: str | None, output: Path | None, no_settings: bool = False
) -> None:
    """Print a Markdown table that compares runs, and write the comparison as an HTML page.

    Args:
        runs: Run folders, or files of predictions.
        step: The evaluation to compare, or None for each run's last.
        source: One held-out set, or None for all of them together.
        output: The page's path, or None to put it in the first run's folder.
        no_settings: Whether to leave the settings out of the printed table. The page keeps them.
    """
    results = [read_evaluation(path, step, source) for path in runs]
    filters = []
    if source:
        filters.append(f"of the held-out set {source}")
    if step is not None:
        filters.append(f"at step {step}")
    if filters and not any(result.figures for result in results):
        raise UserError(f"No run has an evaluation {' '.join(filters)}. A run's metrics.jsonl lists those that it has.")

    pools = group_into_pools(results)
    table = build_comparison_table(pools)
    printed_table = build_comparison_table(pools, with_settings=False) if no_settings else table
    print(printed_table.as_markdown(), flush=True)

    if output is None:
        first_folder = runs[0] if runs[0].is_dir() else runs[0].parent
        output = first_folder / COMPARISON_FILE
    write_comparison(pools, table, output)
    print(as_plain_text(f"\n{table.legend}\nThe page is {output}"), file=sys.stderr)
