"""What plug-ins are given, which work they cause, and how their failures end a run."""

import ast
import json
from collections import Counter
from functools import partial
from statistics import fmean

import pytest
import torch

from tests.support import checkpoints
from tests.support.checks.training import plugins
from tests.support.checks.training.plugins import PLUGINS, objective, plugin
from tests.support.checks.training.runs import NO_CHECKPOINTS, check_step, layout, write_text_task
from tests.support.files import broken_copy, read_rows, write_rows
from tests.support.ranks import run_ranks, train, write_config
from tests.support.steps import around_each_step

JSD = {"loss.routing": "examples.jsd:jsd"}


@pytest.fixture(scope="module")
def text_task(tmp_path_factory):
    return write_text_task(tmp_path_factory.mktemp("text"))


def test_a_users_jsd_is_the_built_in_one_with_its_metrics(tmp_path, base):
    """Another objective overwrites its inputs first."""
    settings = {"loss.routing": [f"{PLUGINS}:in_place", "examples.jsd:jsd"], "loss.chunk_tokens": 5}
    check_step(tmp_path, base | layout(0, 400) | settings)


def test_an_objective_gets_each_token_once_with_its_facts(tmp_path, base):
    settings = objective("records_what_it_is_given", folder=str(tmp_path)) | {"loss.chunk_tokens": 4}
    settings |= {"reward.functions": "tests.support.rewards:length", "train.max_tokens_per_micro_batch": 150}
    result = train(tmp_path, base | NO_CHECKPOINTS | settings, 2).succeeded()
    lines = [ast.literal_eval(line) for path in tmp_path.glob("tokens-*") for line in path.read_text().splitlines()]
    found = sorted(line for line in lines if not line[2].endswith(("42.", "7.", "them.")))  # those are the trial's
    expected = []
    for index, sample in enumerate(result.rollouts):
        rewards = torch.tensor([each["reward"] for each in result.rollouts if each["id"] == sample["id"]])
        grades = (
            sample["reward"],
            pytest.approx(float((sample["reward"] - rewards.mean()) / (rewards.std() + 1e-4)), abs=1e-5),
        )
        facts = 272, sample["id"], sample["text"], index, index // 3
        expected += [(*facts, at, token, *grades) for at, token in enumerate(sample["completion_ids"])]
    assert found == sorted(expected, key=lambda each: each[:6])
    (step,) = result.steps
    assert step["custom/position"] == pytest.approx(fmean(each[5] for each in expected))
    assert step["custom/first"] == pytest.approx(fmean(each["completion_ids"][0] for each in result.rollouts))
    assert step["custom/step"] == 1 and "custom/position" in (result.folder / "report.html").read_text()


def note_teachers(path):
    """Writes how many tokens each teacher scored, and where its weights lie."""

    def wrapper(pipeline, take, _):
        tokens, teachers = Counter(), pipeline.models.teachers
        for role, teacher in teachers.items():
            teacher.backbone.register_forward_hook(lambda _, __, hidden, role=role: tokens.update({role: len(hidden)}))
        output = take()
        memory = {role: [weight.data_ptr() for weight in each.backbone.parameters()] for role, each in teachers.items()}
        towers = {role: id(each.backbone.frozen_tower) for role, each in teachers.items()}
        path.write_text(json.dumps({"tokens": tokens, "memory": memory, "towers": towers}))
        return output

    around_each_step(wrapper)


def with_teachers_noted(folder, settings):
    prepare = partial(note_teachers, folder / "noted.json")
    result = train(folder, settings | NO_CHECKPOINTS, prepare=prepare).succeeded()
    return result, json.loads((folder / "noted.json").read_text())


def test_only_passes_that_are_read_run_and_views_share_their_weights(tmp_path, base, teacher):
    views = {"other": {"model": teacher, "context": f"{PLUGINS}:with_hint"}, "idle": {"model": teacher}, "own": {}}
    settings = {"teachers": views, "loss.routing": f"{PLUGINS}:other_on_r3", "train.max_tokens_per_micro_batch": 1}
    result, noted = with_teachers_noted(tmp_path, base | settings | {"data.shuffle": False})
    on_r3 = sum(len(each["completion_ids"]) for each in result.rollouts if each["id"] == "r3")
    assert noted["tokens"] == {"teacher": result.steps[0]["completion/tokens"], "teachers.other": on_r3}
    for held in (noted["memory"], noted["towers"]):
        assert held["teacher"] == held["teachers.other"] == held["teachers.idle"] != held["teachers.own"]


def test_teachers_that_nothing_can_read_are_not_loaded(tmp_path, base):
    result, noted = with_teachers_noted(tmp_path / "a", base | {"teachers.idle.model": "/no/such/model"})
    assert [*noted["memory"]] == ["teacher"] and "teachers.idle is not used" in result.output
    settings = base | {"teacher.model": "self", "loss.routing": f"{PLUGINS}:entropy_only"}
    result, noted = with_teachers_noted(tmp_path / "b", settings)
    assert not noted["memory"] and result.steps[0]["loss"] == pytest.approx(result.steps[0]["entropy/student"])


@pytest.mark.parametrize(
    "settings", [layout(2, 150), {"train.sequence_parallel_size": 2}], ids=["packed", "sequence parallel"]
)
def test_a_late_teacher_and_weights_from_log_probabilities(tmp_path, base, settings):
    plugins.check_a_late_teacher_and_weights_from_log_probabilities(tmp_path, base | settings, ranks=2)


@pytest.mark.parametrize(("stage", "fault"), [(0, "detached"), (3, "nan")])
def test_a_failure_on_one_rank_stops_all_and_keeps_the_last_whole_step(tmp_path, base, text_task, stage, fault):
    settings = base | text_task
    plugins.check_a_failure_on_one_rank_stops_all_and_keeps_the_last_whole_step(tmp_path, settings, stage, fault)


def test_a_failure_after_a_steps_first_update_keeps_the_step_before(tmp_path, base, text_task):
    plugins.check_a_failure_after_a_steps_first_update_keeps_the_step_before(tmp_path, base | text_task | layout(2))


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        (objective("faulty", fault="late reference"), ["faulty", "logits of `teachers.reference`", "on every call"]),
        (objective("faulty", fault="late rewards"), ["faulty", "`reward`", "on every call"]),
        ({"loss.token_weights": plugin("faulty_weights", fault="nan", trial=False)}, ["faulty_weights gave a weight"]),
        ({"teacher.context": plugin("faulty_context", fault="missing image")}, ["id r4", "faulty_context", "gone.png"]),
        ({"teacher.context": f"{PLUGINS}:context_without_r4"}, ["line 5", "context_without_r4 should return text"]),
    ],
    ids=lambda each: each[-1] if isinstance(each, list) else "",
)
def test_a_failure_that_the_trial_cannot_show(tmp_path, base, settings, phrases):
    train(tmp_path, base | settings, 2).refused(*phrases)


def test_broken_weights_are_not_blamed_on_the_plugin(tmp_path, base, teacher):
    settings = base | JSD | {"teacher.model": broken_copy(teacher, tmp_path / "broken")}
    assert "the objective" not in train(tmp_path, settings).refused("loss of step 1 is not finite").output


def forbid_loading_weights():
    pytest.MonkeyPatch().delattr("opsd.models.loading.pretrained.PretrainedModel.load_model")


def test_check_tries_every_kind_of_plugin_without_weights(tmp_path, base):
    settings = base | {"loss.routing": "examples.extrapolation:loss", "loss.token_weights": f"{PLUGINS}:by_likelihood"}
    settings |= {
        "teacher.context": "sibling",
        "teachers.other.context": f"{PLUGINS}:with_hint",
        "callbacks": f"{PLUGINS}:Journal",
    }

    def check(more):
        return run_ranks(
            tmp_path, ["check", "--config", write_config(tmp_path, settings | more)], prepare=forbid_loading_weights
        )

    output = check({}).succeeded().output
    assert "extrapolation:loss reads teacher's logits, teachers.reference's logits." in output
    assert "It is a. Which is tallest?" in output and "the context sibling rewrites" in output
    assert all(name in output.partition("passed their trial")[2] for name in ("by_likelihood", "with_hint", "Journal"))
    check(objective("faulty", fault="mean", step=0)).refused("In a trial", "faulty should return a tensor of shape")
    check({"callbacks": f"{PLUGINS}:Misspelt"}).refused("Misspelt has on_step_ends")


def test_resuming_with_a_changed_plugin_says_so(tmp_path, resumable, text_task):
    source = "from examples.jsd import jsd\n\ndef loss(batch):\n    return {} * jsd(batch)\n"
    (tmp_path / "my_method.py").write_text(source.format(1))
    settings = resumable | text_task | {"loss.routing": "my_method:loss", "train.lr_schedule": "constant"}
    found = partial(find_in, tmp_path)
    train(tmp_path, settings | {"train.steps": 1}, prepare=found).succeeded()
    assert "has changed" not in train(tmp_path, settings | {"train.steps": 2}, prepare=found).succeeded().output
    (tmp_path / "my_method.py").write_text(source.format(2.5))
    result = train(tmp_path, settings | {"train.steps": 3}, prepare=found).succeeded()
    assert "warning: The objective my_method:loss has changed since step 2" in result.output


def find_in(folder):
    pytest.MonkeyPatch().syspath_prepend(folder)


def test_a_callbacks_state_and_a_plugins_random_numbers_resume_exactly(tmp_path, resumable, text_task):
    settings = resumable | text_task
    plugins.check_a_callbacks_state_and_a_plugins_random_numbers_resume_exactly(tmp_path, settings, ranks=1)


def test_a_callback_ends_a_run_early(tmp_path, resumable, text_task):
    settings = {"data.eval": text_task["data.train"], "callbacks": plugin("Journal", stop_at=1)}
    result = train(tmp_path, resumable | text_task | settings, 2).succeeded()
    assert len(result.steps) == 1
    assert (result.folder / "final").is_dir()
    assert result.evaluations[-1]["step"] == 1


def test_a_callback_fails_and_the_run_goes_on_without_it(tmp_path, resumable, text_task):
    settings = resumable | text_task | {"train.steps": 2}
    result = train(tmp_path, settings | {"callbacks": plugin("Journal", fail_at=1)}, 2)
    result.refused(f"the callback {PLUGINS}:Journal raised AssertionError: out of patience", "Step 1 is saved")
    result = train(tmp_path, settings).succeeded()
    assert len(result.steps) == 2
    assert "Journal is gone" in result.output


def test_a_short_last_step_has_fewer_updates_and_the_run_goes_on_exactly(tmp_path, base, text_task):
    settings = base | text_task | {"train.prompts_per_step": 3, "train.mini_batches": 3}
    settings |= {"train.steps": None, "train.epochs": 1}
    first = train(tmp_path, settings | {"loss.ratio_cap": 2}, 2).succeeded()
    assert [step["micro_batches"] for step in first.steps] == [3, 3, 1]
    longer = train(tmp_path, settings | {"loss.ratio_cap": 2, "train.epochs": 2}, 2).succeeded()
    (path, *_) = sorted(longer.folder.glob("checkpoints/*/zero/*/step.pt"), reverse=True)
    assert torch.load(path) == 14


@pytest.mark.parametrize(
    ("expert", "phrase"), [({}, "the row has no `expert`"), ({"expert": "nobody"}, "`expert` is 'nobody'")]
)
def test_a_row_must_name_a_teacher(tmp_path, base, expert, phrase):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "A?", "expert": "one"}, {"prompt": "B?", **expert}])
    settings = {"data.train": data, "data.teacher_column": "expert", "teachers": {"one": {}}}
    train(tmp_path, base | settings).refused("rows.jsonl, line 2", phrase)


def test_a_text_teacher_and_a_vision_teacher_share_a_step_an_evaluation_and_a_probe(tmp_path, base, teacher, rows):
    named = [row | {"teacher": "eyes" if "images" in str(row) else "words"} for row in read_rows(rows)]
    data, words = (
        write_rows(rows.replace("rows.jsonl", "named.jsonl"), named),
        checkpoints.text_model(tmp_path / "words"),
    )
    settings = base | {"teachers": {"eyes": {"model": teacher}, "words": {"model": words}}, "teacher.model": "self"}
    settings |= {"data.train": data, "data.eval": data, "data.teacher_column": "teacher", "train.zero_stage": 3}
    result = train(tmp_path, settings | NO_CHECKPOINTS, 2).succeeded()
    assert "teachers.words on cpu" in result.output and "teacher on cpu" not in result.output
    assert "eval/teacher_accuracy" in result.evaluations[0] and result.steps[0]["kl/forward"] > 0
    run_ranks(tmp_path, ["probe", "--config", write_config(tmp_path, settings)]).succeeded()
    assert json.loads((result.folder / "probe.json").read_text())["examples"] == 7
