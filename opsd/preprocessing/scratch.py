"""A temporary folder for the built-in task's charts, for commands that must leave a run's own `charts/` alone."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opsd.atomic_io import explaining_write_errors
from opsd.distributed import World


@contextmanager
def scratch_charts(run_folder: Path, world: World) -> Iterator[Path]:
    """Yield a temporary folder for the built-in task's charts, which all ranks share, and delete it afterwards.

    It is made inside `run_folder`, which every node can see. Every rank must enter the block.
    """

    def make_folder() -> Path:
        """Create a uniquely named hidden folder in the run folder."""
        with explaining_write_errors(run_folder):
            run_folder.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=".charts-", dir=run_folder))

    charts = world.run_on_main(make_folder)
    try:
        yield charts
        world.barrier()  # every rank is done with the charts
    finally:
        if world.is_main:
            shutil.rmtree(charts, ignore_errors=True)
