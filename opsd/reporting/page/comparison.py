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
    """Write the HTML page of `opsd compare`: the table, the changed replies and the charts."""
    runs = []
    colours = []  # the seeds of a pool share one
    for pool_index, pool in enumerate(pools):
        for result in pool.results:
            if result.run:
                runs.append(result.run)
                colours.append(pool_index)

    write_page(
        output,
        COMPARISON_FILE,
        pools=pools,
        table=table,
        changes=[changes_from(pools[0], pool) for pool in pools[1:]],
        # Beside results of `opsd eval`, which may be on other questions, curves of training's scores would mislead.
        is_training=all(result.is_training for pool in pools for result in pool.results),
        gain_charts=gain_charts(pools),
        sections=curves.charts_by_section(runs, colours) if runs else {},
    )
