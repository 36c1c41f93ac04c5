"""The writing of a finished run's `final/` folder."""

from pathlib import Path

from opsd.checkpoints import RunIdentity, write_model
from opsd.identity import adapter_files
from opsd.reporting import read_metrics
from opsd.setup import Run
from opsd.sharing import ModelCard


def write_final_model(run: Run, identity: RunIdentity) -> None:
    """Write the trained model and its model card to `final/`.

    Only the main rank calls it, inside `World.sync_errors`, where the other ranks send it their shards of the weights.
    """
    pipeline = run.pipeline
    lora = pipeline.config.student.lora
    folder = Path(pipeline.config.output_dir)
    logged_steps = [line["step"] for line in read_metrics(folder)]
    last_step = max([run.start.step, *logged_steps])
    write_model(
        pipeline.models.exported,
        run.base,
        folder / "final",
        merge_lora=bool(lora and lora.merge),
        whole=pipeline.world.shards.whole,
        stop_ids=identity.stop_ids,
        adapter_files=adapter_files(identity.fingerprints),
        card=ModelCard(identity, run.base, last_step, folder).text,
    )
