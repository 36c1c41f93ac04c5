"""Checks of `opsd export` that the short suite and the nightly one share."""

from tests.support.ranks import run_ranks, train
from tests.support.runs import final_weights


def export(folder, *arguments):
    return run_ranks(folder, ["export", *map(str, arguments)])


def check_an_earlier_checkpoint_exports_as_a_run_that_ended_there(folder, settings, ranks):
    """Train one step and two steps under ZeRO-3, and compare the longer run's checkpoints with both final models."""
    settings = settings | {"train.zero_stage": 3, "train.learning_rate": 0.01, "train.save_every": 1}
    settings |= {"train.prompts_per_step": 2}
    ended = train(folder / "ended", settings | {"train.steps": 1}, ranks).succeeded()
    longer = train(folder, settings | {"train.steps": 2}, ranks).succeeded()
    assert final_weights(ended.folder) != final_weights(longer.folder)

    export(folder, longer.folder / "checkpoints/step-000001", folder / "first/final").succeeded()
    assert final_weights(folder / "first") == final_weights(ended.folder)

    export(folder, longer.folder, folder / "newest/final").succeeded()
    assert final_weights(folder / "newest") == final_weights(longer.folder)
