"""The same command goes on: on any layout, past damage, and never into another run."""

import json
import shutil
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from opsd.atomic_io import exclusive_use
from tests.support.files import copy_checkpoint, edited_weights, key_ending, read_rows, write_rows
from tests.support.interruptions import script_accuracies, train_until
from tests.support.ranks import train
from tests.support.runs import assert_close, assert_identical, checkpoint_names, final_weights, snapshot
from tests.support.steps import around_each_step

NORM = "zero/network.decoder.norm.weight"


@pytest.fixture(scope="module")
def killed_after_five(resumable, tmp_path_factory):
    """Checkpoints at steps 2 and 4, and logs to step 4."""
    settings = resumable | {"train.keep_best": False}
    return train_until(5, tmp_path_factory.mktemp("killed"), settings, number=signal.SIGKILL).folder


@pytest.fixture
def killed(killed_after_five, tmp_path):
    return Path(shutil.copytree(killed_after_five, tmp_path / "run"))


@pytest.mark.parametrize(
    ("before", "after"),
    [((2, 2), (1, 2)), ((1, 2), (2, 2)), ((2, 3), (1, 3)), ((1, 3), (2, 3)), ((2, 1), (3, 3)), ((2, 0), (1, 2))],
    ids=str,
)
def test_another_number_of_ranks_or_another_stage(tmp_path, resumable, unbroken, before, after):
    train_until(3, tmp_path, resumable | {"train.zero_stage": before[1]}, ranks=before[0])
    result = train(tmp_path, resumable | {"train.zero_stage": after[1]}, ranks=after[0]).succeeded()
    assert "Resuming after step 3" in result.output
    assert_close(result, unbroken)
    found, expected = (load_file(run.folder / "final/model.safetensors") for run in (result, unbroken))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, True), (3, True)])
def test_bfloat16_resumes_from_its_float32_masters(tmp_path, resumable, stage, offload):
    settings = resumable | {"student.dtype": "bfloat16", "train.steps": 4, "data.eval": None}
    settings |= {"train.zero_stage": stage, "train.offload_optimizer": offload}
    train_until(2, tmp_path, settings, 2)
    assert_identical(train(tmp_path, settings, 2).succeeded(), train(tmp_path / "whole", settings, 2).succeeded())


def also_convert_deepspeeds_own_checkpoint(folder):
    from deepspeed.checkpoint import ds_to_universal

    from opsd.checkpoints.manager import CheckpointManager

    def save(manager, *arguments, ours=CheckpointManager.save):
        manager.engine._engine.save_checkpoint(folder, "shards")
        if manager.world.is_main:
            paths = ["--input_folder", f"{folder}/shards", "--output_folder", f"{folder}/universal"]
            workers = ["--num_extract_workers", "1", "--num_merge_workers", "1"]
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("sys.argv", ["", *paths, *workers, "--inject_missing_state"])
                ds_to_universal.main(ds_to_universal.parse_arguments())
        return ours(manager, *arguments)

    CheckpointManager.save = save


def test_a_checkpoint_equals_the_one_that_deepspeeds_converter_makes(tmp_path, base):
    result = train(tmp_path, base, 2, prepare=partial(also_convert_deepspeeds_own_checkpoint, tmp_path)).succeeded()

    def contents(folder):
        files = {str(path.relative_to(folder)): torch.load(path, weights_only=False) for path in folder.glob("*/*.pt")}
        return {name: each["param"] if isinstance(each, dict) else float(each) for name, each in files.items()}

    ours, theirs = contents(result.folder / "checkpoints/step-000001/zero"), contents(tmp_path / "universal/zero")
    del theirs["head.weight/fp32.pt"]  # a second copy of the tied embedding
    assert len(ours) > 100
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (f"{NORM}/exp_avg.pt", flip_a_bit, "exp_avg.pt has changed"),
        (f"{NORM}/fp32.pt", lambda path: path.write_bytes(b""), "fp32.pt has 0 bytes"),
        (NORM, shutil.rmtree, "is missing"),
        ("checkpoint.json", lambda path: path.write_text(path.read_text()[:99]), "checkpoint.json is not valid"),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, killed, resumable, unbroken, file, damage, cause):
    damage(killed / "checkpoints/step-000004" / file)
    for name in ("metrics.jsonl", "rollouts.jsonl"):
        with (killed / name).open("a") as log:
            log.write('\0\0\0\n{"step": 5, "lo')
    result = train(tmp_path, resumable).succeeded()
    assert "warning: The checkpoint" in result.output and cause in result.output
    assert "Resuming after step 2" in result.output and "step-000004.damaged" in checkpoint_names(result)
    assert_identical(result, unbroken)


def test_damage_that_only_the_second_rank_reads(tmp_path, killed, resumable, unbroken):
    newest = killed / "checkpoints/step-000004"
    flip_a_bit(newest / list(json.loads((newest / "checkpoint.json").read_text())["files"])[-1])
    result = train(tmp_path, resumable, 2).succeeded()
    assert "Resuming after step 2" in result.output
    assert_close(result, unbroken)


def refused_untouched(tmp_path, settings, *phrases):
    before = snapshot(tmp_path / "run")
    result = train(tmp_path, settings).refused(*phrases)
    assert snapshot(tmp_path / "run") == before
    return result


def test_no_whole_checkpoint(tmp_path, killed, resumable):
    for file in killed.glob(f"checkpoints/*/{NORM}/fp32.pt"):
        flip_a_bit(file)
    refused_untouched(tmp_path, resumable, "No checkpoint in", "is whole")


def test_a_newer_format(tmp_path, killed, resumable):
    (killed / "checkpoints/step-000004/checkpoint.json").write_text('{"format": 2}')
    refused_untouched(tmp_path, resumable, "has format 2", "Upgrade opsd")


def test_settings_that_matter_are_refused_by_name(tmp_path, killed, resumable):
    changes = {"loss.beta": 1, "train.steps": 9, "seed": 3, "loss.chunk_tokens": 7}
    phrases = "loss.beta was 0.5 and is now 1.0", "seed was 0 and is now 3", "9, which changes the cosine"
    assert "chunk_tokens" not in refused_untouched(tmp_path, resumable | changes, *phrases).output


@pytest.mark.parametrize("key", ["data.train", "data.eval"])
def test_other_rows(tmp_path, killed, resumable, rows, key):
    *same, last = read_rows(rows)
    changes = {key: write_rows(tmp_path / "new.jsonl", [*same, last | {"prompt": "And there?"}])}
    refused_untouched(tmp_path, resumable | changes | {"data.media_root": str(Path(rows).parent)}, f"{key} has other")


@pytest.mark.parametrize("key", ["student.model", "teacher.model"])
def test_other_weights(tmp_path, killed, resumable, key):
    other = copy_checkpoint(resumable[key], tmp_path / "other")
    with edited_weights(other) as weights:
        weights[key_ending(weights, "model.norm.weight")] *= 1.02
    refused_untouched(tmp_path, resumable | {key: other}, f"{key} has other weights")


def test_moved_files_and_another_layout_go_on(tmp_path, killed, resumable, unbroken, student, rows):
    moved = {"student.model": copy_checkpoint(student, tmp_path / "student")}
    moved["data.train"] = moved["data.eval"] = f"{shutil.copytree(Path(rows).parent, tmp_path / 'rows')}/rows.jsonl"
    layout = {"train.max_tokens_per_micro_batch": 1, "train.zero_stage": 0, "train.activation_checkpointing": True}
    assert_close(train(tmp_path, resumable | moved | layout).succeeded(), unbroken)


def test_a_kill_before_the_first_checkpoint(tmp_path, resumable, unbroken):
    train_until(2, tmp_path, resumable, number=signal.SIGKILL)
    refused_untouched(tmp_path, resumable | {"seed": 1}, "seed was 0")
    result = train(tmp_path, resumable).succeeded()
    assert "starts again from step 1" in result.output
    assert_identical(result, unbroken)


def test_a_failed_start_leaves_the_folder_free(tmp_path, base):
    train(tmp_path, base | {"student.model": "/no/such/model"}).refused("student.model")
    train(tmp_path, base).succeeded()


def test_a_finished_run_says_so_and_changes_nothing(tmp_path, resumable, unbroken):
    before = snapshot(shutil.copytree(unbroken.folder, tmp_path / "run"))
    result = train(tmp_path, resumable | {"train.zero_stage": 3}, 2).succeeded()
    assert "has already finished" in result.output
    assert result.output.splitlines()[-1] == unbroken.output.splitlines()[-1]
    assert snapshot(result.folder) == before
    refused_untouched(tmp_path, resumable | {"train.learning_rate": 1}, "train.learning_rate was 0.01")


def test_a_run_at_a_constant_rate_can_be_made_longer_but_not_shorter(tmp_path, resumable):
    settings = resumable | {"train.lr_schedule": "constant", "data.eval": None}
    earlier = final_weights(train(tmp_path, settings | {"train.steps": 3}).succeeded().folder)
    refused_untouched(tmp_path, settings | {"train.steps": 2}, "a run of 3 steps, and train.steps now gives 2")
    longer = train(tmp_path, settings).succeeded()
    assert_identical(longer, train(tmp_path / "whole", settings).succeeded())
    assert (longer.folder / "final.step-3/model.safetensors").read_bytes() == earlier


def test_more_epochs_skip_no_row_after_a_short_last_step(tmp_path, base):
    settings = base | {"train.steps": None, "train.prompts_per_step": 3, "rollout.samples_per_prompt": 1}
    train(tmp_path, settings | {"train.epochs": 1}).succeeded()
    train_until(4, tmp_path, settings | {"train.epochs": 2})
    rollouts = train(tmp_path, settings | {"train.epochs": 2}).succeeded().rollouts
    assert Counter(rollout["step"] for rollout in rollouts) == {1: 3, 2: 3, 3: 1, 4: 3, 5: 3, 6: 1}
    assert Counter(rollout["id"] for rollout in rollouts) == {f"r{n}": 2 for n in range(7)}


def test_two_jobs_cannot_share_a_folder(tmp_path, killed, resumable):
    with exclusive_use(killed / ".lock"):
        refused_untouched(tmp_path, resumable, "in use by another job")


def try_the_lock_after_each_step():
    from opsd.errors import UserError

    def wrapper(components, take, step):
        with pytest.raises(UserError, match="in use"), exclusive_use(Path(components.config.output_dir, ".lock")):
            pass
        return take()

    around_each_step(wrapper)


def test_a_job_holds_its_folder_while_it_trains(tmp_path, base):
    assert train(tmp_path, base, prepare=try_the_lock_after_each_step).succeeded().steps


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({}, [3, 8, 9]), ({"train.keep_checkpoints": 1}, [3, 9]), ({"train.keep_best": False}, [8, 9])],
)
def test_the_last_checkpoints_and_the_best_are_kept_across_jobs(tmp_path, resumable, settings, kept):
    settings = resumable | settings | {"train.lr_schedule": "constant"}
    train(tmp_path, settings, prepare=partial(script_accuracies, [0.9, 0.6, 0.4])).succeeded()
    result = train(tmp_path, settings | {"train.steps": 9}, prepare=partial(script_accuracies, [0.6])).succeeded()
    assert checkpoint_names(result) == [f"step-{step:06d}" for step in kept]


def test_save_every_0_writes_no_checkpoint(tmp_path, resumable):
    settings = resumable | {"train.save_every": 0, "train.lr_schedule": "constant", "train.steps": 2}
    assert checkpoint_names(train(tmp_path, settings).succeeded()) == []
    refused_untouched(tmp_path, settings | {"train.steps": 3}, "no checkpoint")


def test_three_ranks_resume_bit_for_bit(tmp_path, resumable):
    """With two, the order of a sum cannot matter."""
    settings = resumable | {"train.zero_stage": 0, "train.steps": 3, "data.eval": None}
    train_until(1, tmp_path, settings, 3)
    assert_identical(train(tmp_path, settings, 3).succeeded(), train(tmp_path / "whole", settings, 3).succeeded())
