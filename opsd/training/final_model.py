"""Writes a finished run's final/."""

from pathlib import Path

from opsd.checkpoints import RunIdentity, write_model
from opsd.identity import adapter_files
from opsd.reporting import read_metrics
from opsd.setup import Run
from opsd.sharing import ModelCard


def write_final_model(run: Run, identity: RunIdentity) -> None:
    """Write the trained model from the main rank, while the other ranks serve their shards of it."""
    pipeline = run.pipeline
    lora = pipeline.config.student.lora
    folder = Path(pipeline.config.output_dir)
    last_step = max([run.start.step, *(line["step"] for line in read_metrics(folder))])
    write_model(
        pipeline.models.exported,
        run.base,
        folder / "final",
        bool(lora and lora.merge),
        pipeline.world.shards.whole,
        identity.stop_ids,
        adapter_files(identity.fingerprints),
        ModelCard(identity, run.base, last_step, folder).text,
    )
