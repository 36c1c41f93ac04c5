"""What the planner chooses on one GPU where nothing is set, for a model of which only the config exists."""

import pytest
import torch

from opsd.distributed import single_process_world
from opsd.planning import estimate, override_settings, with_eval_defaults, with_gpu_defaults
from opsd.planning.pass_memory import PassMemory
from opsd.planning.settings import BUDGET, CACHE, CHECKPOINTING, CHUNK, MERGING, auto_keys
from opsd.preprocessing import open_inputs
from opsd.types import Prompt
from tests.support import checkpoints
from tests.support.checks.commands.plan_command import wide_settings
from tests.support.checks.commands.planned_defaults import chosen_for, one_gpu, traced
from tests.support.files import write_rows
from tests.support.parts import CPU, make_config, make_models


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return wide_settings(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def job(settings, tmp_path_factory):
    return traced(tmp_path_factory.mktemp("traced"), settings)


def test_only_a_gpu_leaves_unset_values_to_the_planner():
    config = make_config()
    assert auto_keys(config, has_gpus=False) == []
    assert (config.train.token_budget, config.rollout.cache_tokens, config.loss.chunk_size) == (16384, 131072, 256)
    assert set(auto_keys(with_gpu_defaults(config), True)) == {BUDGET, CACHE, CHECKPOINTING, CHUNK, MERGING}

    stated = make_config({"train.gradient_accumulation_steps": 2, CHECKPOINTING: False, CACHE: 4096})
    assert set(auto_keys(with_gpu_defaults(stated), True)) == {CHUNK, MERGING}


@pytest.mark.parametrize("gigabytes", [30, 33, 40, 60])
def test_the_values_fit_and_fill_the_gpu(job, gigabytes):
    _, plan = chosen_for(*job, gigabytes)
    assert 0.95 * gigabytes < plan.peak / 1e9 <= gigabytes


def test_checkpointing_is_only_for_a_gpu_that_would_be_idle_without(job):
    workload, config = job
    choices = {gigabytes: chosen_for(workload, config, gigabytes)[0] for gigabytes in range(29, 50)}
    least = min(gigabytes for gigabytes, values in choices.items() if not values[CHECKPOINTING])
    assert [values[CHECKPOINTING] for values in choices.values()] == [gigabytes < least for gigabytes in choices]
    assert least > 29

    with_checkpointing, _ = chosen_for(workload, override_settings(config, {CHECKPOINTING: True}), least)
    assert 2048 <= choices[least][BUDGET] < with_checkpointing[BUDGET]


def test_no_value_is_larger_than_the_work_can_use(job):
    workload, config = job
    values, plan = chosen_for(workload, override_settings(config, {"train.prompts_per_step": 2}), 141)
    assert 0 <= values[BUDGET] - 2 * workload.longest_group < 256
    assert 0 <= values[CACHE] - 2 * workload.longest_group < 1024 + 2 * 64
    assert (values[CHECKPOINTING], values[MERGING], values[CHUNK]) == (False, True, 8192)

    larger = override_settings(config, values | {"train.prompts_per_step": 2, BUDGET: 2**20, CACHE: 2**22})
    assert estimate(workload, larger, one_gpu(141)).peak == plan.peak


def test_a_phase_that_cannot_fit_does_not_starve_the_cache(job):
    values, plan = chosen_for(*job, 26)
    assert plan.phases["backward"] > 26e9 >= plan.phases["sample"]
    assert values[CACHE] > 32768


def test_one_long_teacher_prompt_does_not_hide_how_many_short_rows_fit(settings, tmp_path):
    rows = [{"prompt": "?" * 50, "teacher_prompt": "!" * length} for length in (50, 1900)]
    stated = {"data.train": write_rows(tmp_path / "rows.jsonl", rows), "rollout.max_new_tokens": 16, BUDGET: 4096}
    workload, config = traced(tmp_path, settings | stated)
    fullest = PassMemory(workload, config, 1, CPU).micro_batch
    short_groups = 4096 // (len(workload.student.prompt) + 4 * 16)
    assert fullest.student_tokens == 4096
    assert fullest.completion_tokens >= short_groups * 4 * 16


def test_an_evaluation_plans_its_cache_beside_the_weights_alone(settings, tmp_path):
    rows = write_rows(tmp_path / "held_out.jsonl", [{"prompt": f"{n}?", "answer": "4"} for n in range(32)])
    workload, config = traced(tmp_path, settings | {"data.eval": rows, "eval.samples": 16}, trains=False)
    values, plan = chosen_for(workload, with_eval_defaults(config), 14)
    assert values.keys() == {BUDGET, CACHE, MERGING}
    assert plan.phases.keys() == {"eval"}
    assert 13.9e9 < plan.peak <= 14e9


def test_long_demonstrations_can_fill_a_micro_batch_and_need_another(settings, tmp_path):
    rows = [{"prompt": "?" * 50, "teacher_prompt": "!" * 1500, "answer": "4" * 2400}]
    stated = {
        "data.train": write_rows(tmp_path / "rows.jsonl", rows),
        "loss.routing": ["distil", "sft"],
        "rollout.max_new_tokens": 16,
        "train.prompts_per_step": 2,
    }
    workload, config = traced(tmp_path, settings | stated)
    values, _ = chosen_for(workload, config, 141)
    assert values[BUDGET] < 2 * (1500 + 2400)

    fullest = PassMemory(workload, override_settings(config, values), 1, CPU).micro_batch
    assert fullest.accumulates
    assert fullest.student_tokens >= 2400 + 50


def test_a_prefill_of_many_short_prompts_has_room_for_their_recurrent_states(tmp_path):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = checkpoints.text_model(tmp_path / "model", model_type="qwen3_5_text", layers=12, **heads)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?"}])
    stated = {"student.model": model, "data.train": rows, "rollout.max_new_tokens": 4, BUDGET: 4096}
    workload, config = traced(tmp_path, stated)
    length = len(workload.student.prompt)
    prompts = [Prompt(torch.full([length], token), images=(), placeholder_ids=()) for token in range(32)]
    with torch.no_grad():
        recorded = make_models(model).student.network.prefill(prompts).recurrent
    states = [state for layer in recorded.values() for prompt in layer for state in prompt.values()]
    held = sum(part.nbytes for state in states for part in state)

    planned = PassMemory(workload, config, 1, CPU).sampling_memory(
        workload.student, config.rollout, len(prompts), length
    )
    assert planned["activations"] >= held


@pytest.mark.parametrize(("budget", "warns"), [(None, False), ("auto", False), (16384, True)])
def test_only_a_budget_that_is_set_is_said_to_be_filled_by_a_prompt(tmp_path, caplog, budget, warns):
    model = checkpoints.text_model(tmp_path / "model", max_position_embeddings=32768)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?" * 17000}])
    config = make_config({"student.model": model, "data.train": rows, BUDGET: budget})
    open_inputs(config, single_process_world(), tmp_path / "charts")
    assert ("fill train.max_tokens_per_micro_batch" in caplog.text) == warns
