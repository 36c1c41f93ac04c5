"""Each objective and teacher against a float64 reference, on one rank and on two."""

from functools import partial

import pytest
from safetensors.torch import load_file

from tests.support import rewards
from tests.support.ema import assert_an_ema_is_right_and_resumes
from tests.support.files import copy_checkpoint, edited_weights, read_rows, write_rows
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.interruptions import script_accuracies
from tests.support.objectives import reference_objectives
from tests.support.oracle import reference_step
from tests.support.ranks import train
from tests.support.runs import checkpoint_names, undocumented

LAYOUTS = [(1, 0, 16384), (2, 2, 125), (2, 3, 400)]
LUCKY = {"data.answer_match": "tests.support.rewards:lucky"}


def everywhere(**route):
    return dict.fromkeys(("right", "wrong", "all_wrong"), route)


MIXED = {"right": {"grpo": 2, "rlsd": 0.5}, "wrong": {"distil": 3, "grpo": 1}, "all_wrong": {"sft": 0.25, "distil": 1}}
# The routing as it is set, the table that it stands for, and the divergence's settings.
CASES = {
    "sft": ("sft", everywhere(sft=1), {}),
    "grpo": ("grpo", everywhere(grpo=1), {}),
    "rlsd": ("rlsd", everywhere(rlsd=1), {}),
    "dyme": ("dyme", everywhere(grpo=1) | {"all_wrong": {"sft": 1}}, {}),
    "distil_on_wrong, sampled": (
        "distil_on_wrong",
        everywhere(distil=1) | {"right": {"grpo": 1}},
        {"sampled_token": True},
    ),
    "all four, clipped top-k": (MIXED, MIXED, {"clip": 0.01, "top_k": 20, "beta": 0, "chunk_tokens": 7}),
}


@pytest.mark.parametrize("case", CASES)
def test_an_objective_is_the_references_on_every_layout(tmp_path, base, student, teacher, rows, case):
    routing, table, loss = CASES[case]
    settings = base | REVEALING_STEP | LUCKY | {"loss.routing": routing, "rollout.temperature": 0.8}
    settings |= {f"loss.{key}": value for key, value in loss.items()} | {"train.save_every": 0}
    settings["reward.functions"] = [
        "tests.support.rewards:lucky",
        {"name": "tests.support.rewards:length", "weight": -0.5},
    ]

    def reward(**told):
        return [a - b / 2 for a, b in zip(rewards.lucky(**told), rewards.length(**told), strict=True)]

    reference = None
    for ranks, stage, budget in LAYOUTS:
        layout = {"train.zero_stage": stage, "train.max_tokens_per_micro_batch": budget}
        result = train(tmp_path / str(stage), settings | layout, ranks).succeeded()
        samples = [] if case == "sft" else result.rollouts
        reference = reference or reference_objectives(
            student, teacher, rows, samples, table, rewards.lucky, reward, 0.8, **loss
        )
        assert_step_matches(result, student, reference)
    (step,) = result.steps
    if len({str(route) for route in table.values()}) > 1:
        shares = [step[f"route/{outcome}"] for outcome in table]
        assert min(shares) > 0 and sum(shares) == pytest.approx(1)
    assert undocumented(name for name in step if "tests.support" not in name) == []


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("routing", ["dyme", "grpo"], ids=["GRPO beside SFT", "GRPO beside nothing"])
def test_ranks_that_route_differently(tmp_path, base, student, teacher, rows, stage, routing):
    two = write_rows(rows.replace("rows.jsonl", f"two-{stage}-{routing}.jsonl"), read_rows(rows)[:2])
    settings = {"data.train": two, "train.prompts_per_step": 2, "data.answer_match": "tests.support.rewards:only_r0"}
    result = train(tmp_path, base | REVEALING_STEP | settings | {"loss.routing": routing, "train.zero_stage": stage}, 2)
    judge = rewards.only_r0
    reference = reference_objectives(
        student, teacher, two, result.succeeded().rollouts, CASES[routing][1], judge, judge
    )
    assert_step_matches(result, student, reference)


def test_a_step_with_nothing_to_train(tmp_path, base):
    settings = {"loss.routing": "grpo", "data.answer_match": "tests.support.rewards:never", "train.zero_stage": 3}
    (step,) = train(tmp_path, base | settings, 2).succeeded().steps
    assert (step["loss"], step["grad_norm"], step["reward/total"]) == (0, 0, 0)


def test_the_kls_stay_unclipped(tmp_path, base, student, teacher, rows):
    result = train(tmp_path, base | {"loss.clip": 1e-4, "loss.top_k": 3}).succeeded()
    plain, _ = reference_step(student, teacher, rows, result.rollouts)
    assert result.steps[0]["loss"] < plain.pop("loss") / 10
    assert {name: result.steps[0][name] for name in plain} == pytest.approx(plain, rel=1e-4)


def forbid_sampling():
    pytest.MonkeyPatch().delattr("opsd.rollout.native.engine.NativeEngine.sample")


def test_sft_loads_no_teacher_and_samples_nothing(tmp_path, base):
    settings = base | {
        "loss.routing": "sft",
        "teacher.model": "/no/such/model",
        "teacher.prompt_template": "{{ gone }}",
    }
    result = train(tmp_path, settings, prepare=forbid_sampling).succeeded()
    assert "and no teacher" in result.output and "teacher's settings are not used" in result.output
    assert result.steps[0]["loss"] > 0 and "kl/forward" not in result.steps[0]


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"reward.functions": "tests.support.rewards:fails_on_r4"}, ["line 5 (id r4)", "fails_on_r4 raised ZeroDiv"]),
        ({"reward.functions": "no_such.module"}, ["reward.functions: cannot load no_such.module"]),
        ({"rollout.samples_per_prompt": 1}, ["rollout.samples_per_prompt of 2 or more"]),
    ],
)
def test_rewards_that_cannot_work(tmp_path, base, settings, phrases):
    train(tmp_path, base | {"loss.routing": "grpo"} | settings, 2).refused(*phrases)


@pytest.mark.parametrize("routing", ["grpo", "sft", "distil_on_wrong"])
def test_rows_without_answers_are_refused_at_the_start(tmp_path, base, routing):
    settings = {"loss.routing": routing, "data.train": write_rows(tmp_path / "a.jsonl", [{"prompt": "?"}])}
    assert "Training" not in train(tmp_path, base | settings).refused("line 1", "needs an `answer`").output


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["full", "LoRA"])
def test_an_ema_under_zero_3_is_the_value_worked_out_on_paper_and_resumes(tmp_path, resumable, lora):
    assert_an_ema_is_right_and_resumes(tmp_path, resumable, lora)


@pytest.mark.parametrize(("kind", "rate"), [("live", 1), ("ema", 0.25)])
def test_a_moving_teacher_scores_with_its_moved_weights(tmp_path, base, student, rows, kind, rate):
    """The tower trains, so cached outputs of the teacher's would show."""
    settings = base | {"teacher.model": kind, "student.freeze": [], "train.learning_rate": 0.02, "train.zero_stage": 3}
    settings |= {"teacher.ema_rate": rate} if kind == "ema" else {}
    moved = copy_checkpoint(train(tmp_path, settings, 2).succeeded().folder / "final", tmp_path / "s")
    teacher = copy_checkpoint(student, tmp_path / "t")
    with edited_weights(teacher) as weights:
        for name, trained in load_file(f"{moved}/model.safetensors").items():
            weights[name].lerp_(trained, rate)
    for result in (
        train(tmp_path / "unbroken", settings | {"train.steps": 2}, 2),
        train(tmp_path, settings | {"train.steps": 2}),
    ):
        second = [each for each in result.succeeded().rollouts if each["step"] == 2]
        expected, _ = reference_step(moved, teacher, rows, second)
        assert {name: result.steps[1][name] for name in expected} == pytest.approx(expected, rel=2e-4)


def test_early_stopping(tmp_path, resumable):
    settings = resumable | {"train.patience": 2, "train.eval_every": 1, "train.save_every": 50}
    result = train(tmp_path, settings, prepare=partial(script_accuracies, [0.2, 0.1, 0.5, 0.5, 0.4])).succeeded()
    assert len(result.steps) == 4 and "not beaten that of step 2" in result.output
    assert checkpoint_names(result) == ["step-000002", "step-000004"]
    assert "already finished" in train(tmp_path, settings).succeeded().output
