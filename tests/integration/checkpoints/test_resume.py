"""The same command goes on: on any layout, past damage, and never into another run."""

import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

from opsd.atomic_io import lock_file
from opsd.checkpoints.manifest import DamagedCheckpoint, read_manifest, verify_files
from opsd.errors import UserError
from tests.support.checks.checkpoints.resumes import (
    assert_ends_close,
    assert_resumes_bit_for_bit,
    copy_up_to_checkpoint,
    three_steps,
)
from tests.support.files import copy_checkpoint, edited_weights, key_ending, read_rows, write_rows
from tests.support.interruptions import script_accuracies, train_until
from tests.support.ranks import train
from tests.support.runs import assert_identical, checkpoint_names, final_weights, snapshot
from tests.support.steps import around_each_step

NORM = "zero/network.decoder.norm.weight"


@pytest.fixture(scope="module")
def settings(resumable):
    return three_steps(resumable)


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    """The unbroken run, on one rank under ZeRO-2."""
    return train(tmp_path_factory.mktemp("whole"), settings).succeeded()


@pytest.fixture
def killed(whole, tmp_path):
    """A run folder with checkpoints of steps 1 and 2, and logs to step 3."""
    return copy_up_to_checkpoint(2, whole, tmp_path)


@pytest.fixture(scope="module")
def minimal(base):
    """Settings for tests in which it does not matter what is learnt."""
    return base | {
        "teacher.model": "self",
        "rollout.samples_per_prompt": 1,
        "rollout.max_new_tokens": 2,
        "train.prompts_per_step": 1,
        "train.zero_stage": 0,
    }


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def on_two_ranks(whole, settings, tmp_path_factory):
    """The run as two ranks finish it under ZeRO-3, after the last file of step 2's checkpoint was damaged."""
    folder = tmp_path_factory.mktemp("two-ranks")
    newest = copy_up_to_checkpoint(2, whole, folder) / "checkpoints/step-000002"
    flip_a_bit(newest / list(read_manifest(newest).files)[-1])
    return train(folder, settings | {"train.zero_stage": 3}, 2).succeeded()


def test_damage_that_only_the_second_rank_reads(on_two_ranks):
    assert "Resuming after step 1" in on_two_ranks.output


def test_more_ranks_go_on_at_another_stage(on_two_ranks, whole):
    assert_ends_close(on_two_ranks, whole)


def test_fewer_ranks_go_on_with_moved_files_and_another_layout(tmp_path, on_two_ranks, whole, settings, student, rows):
    copy_up_to_checkpoint(2, on_two_ranks, tmp_path)
    moved_rows = shutil.copytree(Path(rows).parent, tmp_path / "rows") / "rows.jsonl"
    changes = {
        "student.model": copy_checkpoint(student, tmp_path / "student"),
        "data.train": str(moved_rows),
        "data.eval": str(moved_rows),
        "train.max_tokens_per_micro_batch": 1,
        "train.zero_stage": 0,
        "train.activation_checkpointing": True,
    }
    result = train(tmp_path, settings | changes).succeeded()
    assert "Resuming after step 2" in result.output
    assert_ends_close(result, whole)


def test_bfloat16_resumes_bit_for_bit_from_its_float32_masters(tmp_path, settings):
    layout = {"student.dtype": "bfloat16", "train.zero_stage": 2, "train.offload_optimizer": True}
    assert_resumes_bit_for_bit(tmp_path, settings | layout | {"data.eval": None}, ranks=1)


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


def optimizer_states(checkpoint):
    """Read each weight's tensors and count of updates, by their files' names."""
    states = {}
    for path in checkpoint.glob("zero/*/*.pt"):
        content = torch.load(path, weights_only=False)
        name = f"{path.parent.name}/{path.name}"
        states[name] = content["param"] if isinstance(content, dict) else float(content)
    return states


def test_a_checkpoint_equals_the_one_that_deepspeeds_converter_makes(tmp_path, base):
    result = train(tmp_path, base, 2, prepare=partial(also_convert_deepspeeds_own_checkpoint, tmp_path)).succeeded()
    found = optimizer_states(result.folder / "checkpoints/step-000001")
    expected = optimizer_states(tmp_path / "universal")
    del expected["head.weight/fp32.pt"]  # a second copy of the tied embedding
    assert len(found) > 100
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:99])


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (f"{NORM}/exp_avg.pt", flip_a_bit, "exp_avg.pt has changed"),
        (f"{NORM}/fp32.pt", cut_short, "fp32.pt has 99 bytes"),
        (NORM, shutil.rmtree, "is missing"),
        ("checkpoint.json", cut_short, "checkpoint.json is not valid"),
    ],
)
def test_each_kind_of_damage_is_named(killed, file, damage, cause):
    checkpoint = killed / "checkpoints/step-000002"
    damage(checkpoint / file)
    with pytest.raises(DamagedCheckpoint, match=cause):
        verify_files(checkpoint, read_manifest(checkpoint).files.items())


def test_a_damaged_checkpoint_and_torn_logs_fall_back_to_the_step_before(tmp_path, killed, settings, whole):
    flip_a_bit(killed / "checkpoints/step-000002" / NORM / "exp_avg.pt")
    for name in ("metrics.jsonl", "rollouts.jsonl"):
        with (killed / name).open("a") as log:
            log.write('\0\0\0\n{"step": 4, "lo')
    result = train(tmp_path, settings).succeeded()
    assert "warning: The checkpoint" in result.output
    assert "exp_avg.pt has changed" in result.output
    assert "Resuming after step 1" in result.output
    assert "step-000002.damaged" in checkpoint_names(result)
    assert_identical(result, whole)


def refused_untouched(tmp_path, settings, *phrases):
    before = snapshot(tmp_path / "run")
    result = train(tmp_path, settings).refused(*phrases)
    assert snapshot(tmp_path / "run") == before
    return result


def test_no_whole_checkpoint(tmp_path, killed, settings):
    flip_a_bit(killed / "checkpoints/step-000001" / NORM / "fp32.pt")
    cut_short(killed / "checkpoints/step-000002/checkpoint.json")
    refused_untouched(tmp_path, settings, "No checkpoint in", "is whole")


def test_a_newer_format(tmp_path, killed, settings):
    (killed / "checkpoints/step-000002/checkpoint.json").write_text('{"format": 2}')
    refused_untouched(tmp_path, settings, "has format 2", "Upgrade opsd")


def test_settings_that_matter_are_refused_by_name(tmp_path, killed, settings):
    changes = {"loss.beta": 1, "train.steps": 9, "seed": 3, "loss.chunk_tokens": 7}
    phrases = "loss.beta was 0.5 and is now 1.0", "seed was 0 and is now 3", "9, which changes the cosine"
    assert "chunk_tokens" not in refused_untouched(tmp_path, settings | changes, *phrases).output


@pytest.mark.parametrize("key", ["data.train", "data.eval"])
def test_other_rows(tmp_path, killed, settings, rows, key):
    *same, last = read_rows(rows)
    changes = {key: write_rows(tmp_path / "new.jsonl", [*same, last | {"prompt": "And there?"}])}
    refused_untouched(tmp_path, settings | changes | {"data.media_root": str(Path(rows).parent)}, f"{key} has other")


@pytest.mark.parametrize("key", ["student.model", "teacher.model"])
def test_other_weights(tmp_path, killed, settings, key):
    other = copy_checkpoint(settings[key], tmp_path / "other")
    with edited_weights(other) as weights:
        weights[key_ending(weights, "model.norm.weight")] *= 1.02
    refused_untouched(tmp_path, settings | {key: other}, f"{key} has other weights")


def test_a_kill_before_the_first_checkpoint(tmp_path, settings, whole):
    copy_up_to_checkpoint(0, whole, tmp_path)
    refused_untouched(tmp_path, settings | {"seed": 1}, "seed was 0")
    result = train(tmp_path, settings).succeeded()
    assert "starts again from step 1" in result.output
    assert_identical(result, whole)


def test_a_failed_start_leaves_the_folder_free(tmp_path, minimal):
    train(tmp_path, minimal | {"student.model": "/no/such/model"}).refused("student.model")
    train(tmp_path, minimal).succeeded()


def test_a_finished_run_says_so_and_changes_nothing(tmp_path, settings, whole):
    before = snapshot(shutil.copytree(whole.folder, tmp_path / "run"))
    result = train(tmp_path, settings | {"train.zero_stage": 3}, 2).succeeded()
    assert "has already finished" in result.output
    assert result.output.splitlines()[-1] == whole.output.splitlines()[-1]
    assert snapshot(result.folder) == before
    refused_untouched(tmp_path, settings | {"train.learning_rate": 1}, "train.learning_rate was 0.01")


def test_a_run_at_a_constant_rate_can_be_made_longer_but_not_shorter(tmp_path, settings):
    constant = settings | {"train.lr_schedule": "constant", "data.eval": None}
    earlier = final_weights(train(tmp_path, constant | {"train.steps": 2}).succeeded().folder)
    refused_untouched(tmp_path, constant | {"train.steps": 1}, "a run of 2 steps, and train.steps now gives 1")
    longer = train(tmp_path, constant).succeeded()
    assert_identical(longer, train(tmp_path / "whole", constant).succeeded())
    assert (longer.folder / "final.step-2/model.safetensors").read_bytes() == earlier


def test_more_epochs_skip_no_row_after_a_short_last_step(tmp_path, minimal):
    settings = minimal | {"train.steps": None, "train.prompts_per_step": 3}
    train(tmp_path, settings | {"train.epochs": 1}).succeeded()
    train_until(4, tmp_path, settings | {"train.epochs": 2})
    rollouts = train(tmp_path, settings | {"train.epochs": 2}).succeeded().rollouts
    assert Counter(rollout["step"] for rollout in rollouts) == {1: 3, 2: 3, 3: 1, 4: 3, 5: 3, 6: 1}
    assert Counter(rollout["id"] for rollout in rollouts) == {f"r{n}": 2 for n in range(7)}


def test_two_jobs_cannot_share_a_folder(tmp_path, killed, settings):
    with lock_file(killed / ".lock"):
        refused_untouched(tmp_path, settings, "in use by another job")


def try_the_lock_after_each_step():
    def wrapper(pipeline, take, step):
        with pytest.raises(UserError, match="in use"), lock_file(Path(pipeline.config.output_dir, ".lock")):
            pass
        return take()

    around_each_step(wrapper)


def test_a_job_holds_its_folder_while_it_trains(tmp_path, minimal):
    assert train(tmp_path, minimal, prepare=try_the_lock_after_each_step).succeeded().steps


@pytest.mark.parametrize(
    ("keeping", "kept"), [({}, [1, 4, 5]), ({"train.keep_checkpoints": 1, "train.keep_best": False}, [5])]
)
def test_the_last_checkpoints_and_the_best_are_kept_across_jobs(tmp_path, minimal, keeping, kept):
    """Step 1 is not due for a save. It is the best, since step 0 has no checkpoint and step 4 only ties with it."""
    held_out = write_rows(tmp_path / "held-out.jsonl", [{"prompt": "Q", "answer": "a"}])
    settings = minimal | keeping | {"data.eval": held_out, "train.eval_every": 1, "train.save_every": 2}
    train(tmp_path, settings | {"train.steps": 3}, prepare=partial(script_accuracies, [0.9, 0.6, 0.4, 0.4])).succeeded()
    result = train(tmp_path, settings | {"train.steps": 5}, prepare=partial(script_accuracies, [0.6, 0.5])).succeeded()
    assert checkpoint_names(result) == [f"step-{step:06d}" for step in kept]


def test_save_every_0_writes_no_checkpoint(tmp_path, minimal, rows):
    settings = minimal | {"train.save_every": 0, "data.eval": rows}
    assert checkpoint_names(train(tmp_path, settings).succeeded()) == []
    refused_untouched(tmp_path, settings | {"train.steps": 2}, "no checkpoint")
