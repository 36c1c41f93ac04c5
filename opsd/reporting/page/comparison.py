"""The page of `opsd compare`."""

from collections.abc import Sequence
from pathlib import Path

from opsd.reporting.comparison.changes import changes_from
from opsd.reporting.comparison.pools import Pool
from opsd.reporting.comparison.table import Table
from opsd.reporting.page import curves
from opsd.reporting.page.gain_and_drift import gain_charts
from opsd.reporting.page.render import write_page

COMPARISON_FILE = "comparison.html"


def write_comparison(pools: Sequence[Pool], table: Table, output: Path) -> None:
    """The seeds of a pool share a colour."""
    drawn = [(number, result.run) for number, pool in enumerate(pools) for result in pool.results if result.run]
    write_page(
        output,
        COMPARISON_FILE,
        pools=pools,
        table=table,
        changes=[changes_from(pools[0], pool) for pool in pools[1:]],
        # The scores in training would pass for those of `opsd eval`, which may have had other questions.
        is_training=all(result.is_training for pool in pools for result in pool.results),
        gain_charts=gain_charts(pools),
        sections=curves.charts_by_section([run for _, run in drawn], [number for number, _ in drawn]) if drawn else {},
    )
