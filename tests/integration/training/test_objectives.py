"""Each objective and teacher against a float64 oracle, on one rank and on two."""

from functools import partial

import pytest

from tests.support.checks.training import objectives
from tests.support.checks.training.runs import NO_CHECKPOINTS, layout, oracle_for, write_text_task
from tests.support.files import write_rows
from tests.support.interruptions import script_accuracies
from tests.support.ranks import train
from tests.support.runs import checkpoint_names


@pytest.fixture(scope="module")
def text_task(tmp_path_factory):
    return write_text_task(tmp_path_factory.mktemp("text"))


@pytest.mark.parametrize(
    ("case", "ranks", "settings"),
    [("all four, clipped top-k", 2, layout(2, 125)), ("distil_on_wrong, sampled", 1, {}), ("sft", 1, {})],
)
def test_an_objective_is_the_oracles(tmp_path, base, case, ranks, settings):
    objectives.check_objective(tmp_path, base | settings, case, ranks)


@pytest.mark.parametrize(
    ("routing", "stage"), [("dyme", 2), ("grpo", 3)], ids=["GRPO beside SFT", "GRPO beside nothing"]
)
def test_ranks_that_route_differently(tmp_path, base, routing, stage):
    objectives.check_ranks_that_route_differently(tmp_path, base, stage, routing)


def test_a_step_with_nothing_to_train(tmp_path, base, text_task):
    settings = {"loss.routing": "grpo", "data.answer_match": "tests.support.rewards:never", "train.zero_stage": 3}
    (step,) = train(tmp_path, base | text_task | settings, 2).succeeded().steps
    assert (step["loss"], step["grad_norm"], step["reward/total"]) == (0, 0, 0)


def test_the_kls_stay_unclipped(tmp_path, base, text_task):
    settings = base | text_task | NO_CHECKPOINTS
    result = train(tmp_path, settings | {"loss.clip": 1e-4, "loss.top_k": 3}).succeeded()
    unclipped, _ = oracle_for(settings, result.rollouts)

    (step,) = result.steps
    assert step["loss"] < unclipped["loss"] / 10
    for name in unclipped.keys() - {"loss"}:
        assert step[name] == pytest.approx(unclipped[name], rel=1e-4), name


def forbid_sampling():
    pytest.MonkeyPatch().delattr("opsd.rollout.native.engine.NativeEngine.sample")


def test_sft_loads_no_teacher_and_samples_nothing(tmp_path, base, text_task):
    settings = {"loss.routing": "sft", "teacher.model": "/no/such/model", "teacher.prompt_template": "{{ gone }}"}
    result = train(tmp_path, base | text_task | settings, prepare=forbid_sampling).succeeded()
    assert "and no teacher" in result.output
    assert "teacher's settings are not used" in result.output
    assert result.steps[0]["loss"] > 0
    assert "kl/forward" not in result.steps[0]


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"reward.functions": "tests.support.rewards:fails_on_r4"}, ["line 5 (id r4)", "fails_on_r4 raised ZeroDiv"]),
        ({"reward.functions": "no_such.module"}, ["reward.functions: cannot load no_such.module"]),
        ({"rollout.samples_per_prompt": 1}, ["rollout.samples_per_prompt of 2 or more"]),
    ],
)
def test_rewards_that_cannot_work(tmp_path, base, text_task, settings, phrases):
    train(tmp_path, base | text_task | {"loss.routing": "grpo"} | settings, 2).refused(*phrases)


@pytest.mark.parametrize("routing", ["grpo", "sft", "distil_on_wrong"])
def test_rows_without_answers_are_refused_at_the_start(tmp_path, base, routing):
    settings = {"loss.routing": routing, "data.train": write_rows(tmp_path / "a.jsonl", [{"prompt": "?"}])}
    assert "Training" not in train(tmp_path, base | settings).refused("line 1", "needs an `answer`").output


def test_a_live_teacher_scores_with_its_moved_weights(tmp_path, base):
    objectives.check_a_moving_teacher_scores_with_its_moved_weights(tmp_path, base, rate=1, ranks=1)


def test_early_stopping(tmp_path, resumable, text_task):
    settings = resumable | text_task | {"data.eval": text_task["data.train"]}
    settings |= {"train.patience": 2, "train.eval_every": 1, "train.save_every": 50}
    result = train(tmp_path, settings, prepare=partial(script_accuracies, [0.2, 0.1, 0.5, 0.5, 0.4])).succeeded()
    assert len(result.steps) == 4
    assert "not beaten that of step 2" in result.output
    assert checkpoint_names(result) == ["step-000002", "step-000004"]
    assert "already finished" in train(tmp_path, settings).succeeded().output
