"""An image that goes bad in the middle of a run."""

import shutil
from functools import partial

from tests.support.files import write_picture, write_rows
from tests.support.ranks import train
from tests.support.runs import assert_identical, checkpoint_names
from tests.support.steps import spoil_before


def trained_ids(result):
    return {rollout["id"] for rollout in result.rollouts}


def assert_a_bad_image_costs_no_step(tmp_path, base, ranks, stage):
    """Spoil an image of step 3. Step 2 must be saved, and the run must go on with the row skipped or mended."""
    rows = [
        {"prompt": "Q", "hint": n, "answer": "a", "image": write_picture(tmp_path / f"{n}.png", 28, 28, n)}
        for n in range(8)
    ]
    settings = base | {
        "teacher.model": "self",
        "teacher.prompt_template": "{{ hint }} {{ prompt }}",
        "data.train": write_rows(tmp_path / "rows.jsonl", rows),
        "data.eval_fraction": 0.25,
        "rollout.samples_per_prompt": 2,
        "rollout.max_new_tokens": 4,
        "train.steps": 3,
        "train.prompts_per_step": 2,
        "train.zero_stage": stage,
    }
    whole = train(tmp_path / "whole", settings, ranks).succeeded()
    doomed = next(rollout["id"] for rollout in whole.rollouts if rollout["step"] == 3)
    image = tmp_path / rows[doomed - 1]["image"]
    picture = image.read_bytes()

    failed = train(tmp_path, settings, ranks, prepare=partial(spoil_before, 3, image))
    failed.refused(f"line {doomed}", image.name, "Step 2 is saved", "data.skip_bad_rows")
    assert checkpoint_names(failed) == ["step-000002"]
    shutil.copytree(failed.folder, tmp_path / "mended/run")

    skipping = train(tmp_path, settings | {"data.skip_bad_rows": True}, ranks).succeeded()
    assert "Resuming after step 2" in skipping.output
    assert "1 training and 0 held-out example(s)" in skipping.output
    assert len(skipping.steps) == 3
    assert trained_ids(skipping) == trained_ids(whole) - {doomed}  # so no held-out row was trained on

    image.write_bytes(picture)
    assert_identical(train(tmp_path / "mended", settings, ranks).succeeded(), whole)
