"""Writes a finished run's final/."""

from pathlib import Path

from opsd.checkpoints import RunIdentity, write_model
from opsd.identity import adapter_files
from opsd.setup import Run


def write_final_model(run: Run, identity: RunIdentity) -> None:
    """Write the trained model from the main rank, while the other ranks serve their shards of it."""
    pipeline = run.pipeline
    lora = pipeline.config.student.lora
    write_model(
        pipeline.models.exported,
        run.base,
        Path(pipeline.config.output_dir, "final"),
        bool(lora and lora.merge),
        pipeline.world.shards.whole,
        identity.stop_ids,
        adapter_files(identity.fingerprints),
    )
