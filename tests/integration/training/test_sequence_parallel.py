"""A row divided among real ranks gives the float64 reference's loss and gradients, and the same samples."""

import json
from functools import partial

import pytest

from tests.support import checkpoints
from tests.support.activations import kept_activations
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.files import write_picture, write_rows, write_rows_for
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.oracle import reference_step
from tests.support.ranks import train
from tests.support.runs import assert_close
from tests.support.steps import around_each_step

DIVIDED = {"train.sequence_parallel_size": 2}
TRAINED_TOWER = {"student.freeze": [], "train.activation_checkpointing": True}


@pytest.fixture(scope="module")
def plain(base, student, teacher, rows, tmp_path_factory):
    rollouts = train(tmp_path_factory.mktemp("plain"), base).succeeded().rollouts
    return rollouts, reference_step(student, teacher, rows, rollouts)


@pytest.mark.parametrize(
    ("ranks", "size", "stage", "budget", "trained_tower"),
    [
        (2, 2, 0, 16384, True),
        (2, 2, 1, 125, False),
        (2, 2, 2, 16384, False),
        (2, 2, 2, 400, True),
        (2, 2, 3, 400, False),
        (2, 2, 3, 125, True),
        pytest.param(4, 2, 3, 125, True, id="two groups, one of which runs a dummy token"),
        pytest.param(4, 4, 2, 400, True, id="more ranks than key heads"),
    ],
)
def test_a_step_matches_the_reference(tmp_path, base, student, plain, ranks, size, stage, budget, trained_tower):
    settings = {"train.sequence_parallel_size": size, "train.zero_stage": stage}
    settings |= {"train.max_tokens_per_micro_batch": budget} | (TRAINED_TOWER if trained_tower else {})
    result = train(tmp_path, base | REVEALING_STEP | settings, ranks).succeeded()
    assert f"divided among {size} ranks, in {ranks // size} group(s)" in result.output
    assert result.rollouts == plain[0]
    assert_step_matches(result, student, plain[1], **{"frozen": ()} if trained_tower else {})


@pytest.mark.parametrize(
    ("build", "takes"),
    [
        (checkpoints.llava_onevision, ("image", "video")),
        (checkpoints.qwen_vl, ("image", "video")),
        (partial(checkpoints.qwen_vl, architecture="Qwen2_5_VL"), ("image", "video")),
        (checkpoints.internvl, ("image",)),
        (checkpoints.smolvlm, ("image",)),
        (checkpoints.text_model, ()),
        (partial(checkpoints.qwen3_vl, model_type="qwen3_vl_moe"), ("image", "video")),
    ],
    ids=["LLaVA-OV", "Qwen2-VL", "Qwen2.5-VL", "InternVL", "SmolVLM", "text", "Qwen3-VL"],
)
def test_each_family_with_its_media(tmp_path, base, build, takes):
    student, rows = build(tmp_path / "a", stop_ids=MANY_STOP_IDS), write_rows_for(takes, tmp_path)
    teacher = build(tmp_path / "b", seed=1)
    settings = {"student.model": student, "teacher.model": teacher, "data.train": rows, "student.freeze": []}
    result = train(tmp_path, base | REVEALING_STEP | DIVIDED | settings, 2).succeeded()
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts), frozen=())


def test_key_heads_that_the_ranks_do_not_divide_and_a_single_token_to_train(tmp_path, base, rows):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    student, teacher = (
        checkpoints.llava_onevision(tmp_path / str(seed), seed=seed, hidden=48, text_changes=heads) for seed in (0, 1)
    )
    settings = {"student.model": student, "teacher.model": teacher, "train.prompts_per_step": 1, "data.shuffle": False}
    for new_tokens in (1, 5):
        settings |= {"rollout.samples_per_prompt": 1, "rollout.max_new_tokens": new_tokens}
        result = train(tmp_path / f"run{new_tokens}", base | REVEALING_STEP | DIVIDED | settings, 2).succeeded()
        assert result.rollouts == train(tmp_path / f"alone{new_tokens}", base | settings).succeeded().rollouts
        assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts))


def test_a_run_with_evaluation_can_be_divided_from_its_checkpoint_on(tmp_path, resumable):
    settings = resumable | {"train.lr_schedule": "constant", "teacher.model": "ema", "train.zero_stage": 3}
    whole = train(tmp_path / "whole", settings).succeeded()
    train(tmp_path, settings | {"train.steps": 3}).succeeded()
    result = train(tmp_path, settings | DIVIDED, 2).succeeded()
    assert_close(result, whole)
    assert [line["eval/accuracy"] for line in result.evaluations] == [e["eval/accuracy"] for e in whole.evaluations]
    newest = [json.loads((run.folder / "samples/step-000006.json").read_text()) for run in (result, whole)]
    found, expected = (
        [token["divergence"] for each in record["examples"] for one in each["completions"] for token in one["tokens"]]
        for record in newest
    )
    assert found == pytest.approx(expected, rel=2e-3)


def test_a_groups_first_rank_decides_the_rewards(tmp_path, base):
    settings = base | {"loss.routing": "grpo", "reward.functions": ["tests.support.rewards:of_this_rank"]}
    assert_close(train(tmp_path, settings | DIVIDED, 2).succeeded(), train(tmp_path / "alone", settings).succeeded())


def record_the_work(folder):
    """The bytes that autograd keeps for the backward pass, and the tiles that the towers read."""

    def wrapper(components, take, step):
        tiles = []
        for backbone in components.models.backbones:
            backbone.frozen_tower.module.register_forward_pre_hook(lambda _, given: tiles.append(len(given[0])))
        with kept_activations(components.engine.weights.values()) as saved:
            outcome = take()
        (folder / f"{components.world.rank}.json").write_text(json.dumps([saved(), sum(tiles)]))
        return outcome

    around_each_step(wrapper)


def test_a_rank_keeps_about_half_of_the_activations_and_reads_half_of_the_tiles(tmp_path, base):
    student = checkpoints.llava_onevision(tmp_path / "student", layers=4)
    frames = [write_picture(tmp_path / f"{n}.png", 30, 30, seed=n) for n in range(20)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "What happens? " * 60, "videos": [frames]}])
    settings = base | {"student.model": student, "data.train": rows, "train.prompts_per_step": 1}
    for name, layout, ranks in (("whole", {}, 1), ("divided", DIVIDED, 2)):
        train(tmp_path / name, settings | layout, ranks, prepare=partial(record_the_work, tmp_path / name)).succeeded()
    saved, tiles = json.loads((tmp_path / "whole/0.json").read_text())
    for rank in (0, 1):
        own_saved, own_tiles = json.loads((tmp_path / f"divided/{rank}.json").read_text())
        assert own_saved < 0.65 * saved and (own_tiles, tiles) == (20, 40)


@pytest.mark.parametrize(
    ("ranks", "size", "teachers_heads", "phrases"),
    [
        (3, 3, 4, ("the student's 4 attention heads", "can be 1.")),
        (2, 2, 3, ("the teacher's 3 attention heads", "can be 1.")),
        (2, 4, 4, ("the 2 rank(s)", "can be 1 or 2.")),
    ],
)
def test_a_size_that_does_not_divide_is_refused_at_the_start(tmp_path, base, ranks, size, teachers_heads, phrases):
    heads = {"num_attention_heads": teachers_heads, "num_key_value_heads": 1}
    teacher = checkpoints.llava_onevision(tmp_path / "teacher", hidden=48, text_changes=heads)
    result = train(tmp_path, base | {"teacher.model": teacher, "train.sequence_parallel_size": size}, ranks)
    assert "Checking" not in result.refused(f"train.sequence_parallel_size is {size}", *phrases).output
