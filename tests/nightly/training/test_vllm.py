"""Further cases against vLLM's own server, which here has a text model with tied embeddings."""

import json
from types import SimpleNamespace

import pytest
import torch

from opsd.config import RolloutSettings
from opsd.vllm import Server
from opsd.vllm.nccl import nccl_version
from opsd.vllm.server_info import served_nccl_version
from tests.support.adapters import write_adapter
from tests.support.checks.commands.eval_command import command
from tests.support.checks.training.vllm_runs import (
    GREEDY_STEPS,
    SAMPLED_TOKEN,
    SCORED_STEPS,
    STUDENTS_TOP_K,
    TEACHERS_TOP_K,
    WEIGHTED_BY_TEACHER,
    assert_importance_weight,
    assert_server_loads_final,
    assert_taught_as_locally,
    assert_trained_as_natively,
    restore_server,
    train_natively,
    train_with_local_teacher,
)
from tests.support.checks.training.without_answers import without_answers
from tests.support.files import write_rows, write_rows_for
from tests.support.held_out_oracle import naive_divergence
from tests.support.interruptions import train_until
from tests.support.ranks import train
from tests.support.runs import assert_close
from tests.support.vllm_server import text_model, vllm_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model = text_model(folder / "served")
    with vllm_server(model, folder / "server.log") as url:
        yield SimpleNamespace(url=url, model=model)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def text_rows(tmp_path_factory):
    return write_rows_for((), tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def sampling(server, other_model, text_rows):
    return GREEDY_STEPS | {
        "student.model": server.model,
        "teacher.model": other_model,
        "data.train": text_rows,
        "rollout.engine": "vllm",
        "rollout.url": server.url,
    }


@pytest.fixture(scope="module")
def native_run(sampling, tmp_path_factory):
    return train_natively(tmp_path_factory.mktemp("native"), sampling)


@pytest.fixture
def teaching(server, other_model, text_rows):
    restore_server(server.url, server.model)
    return SCORED_STEPS | {
        "student.model": other_model,
        "teacher.model": server.model,
        "teacher.url": server.url,
        "data.train": text_rows,
    }


@pytest.mark.parametrize(
    ("layout", "ranks"), [({}, 1), ({"train.sequence_parallel_size": 2}, 2)], ids=["one rank", "sequence parallel"]
)
def test_three_greedy_steps_give_the_native_tokens_and_losses_and_the_server_loads_final(
    tmp_path, server, sampling, native_run, layout, ranks
):
    served_run = train(tmp_path, sampling | layout, ranks).succeeded()
    assert_trained_as_natively(served_run, native_run)
    assert_server_loads_final(server.url, served_run.folder / "final", server.model)


def test_a_server_of_the_base_samples_for_a_student_that_is_an_adapter(tmp_path, server, sampling):
    settings = sampling | {"student.model": write_adapter(server.model, tmp_path / "adapter")}
    served_run = train(tmp_path / "served", settings).succeeded()
    assert_trained_as_natively(served_run, train_natively(tmp_path / "native", settings))


def test_without_a_cap_a_gap_is_reported_and_weighs_nothing(tmp_path, sampling, native_run):
    assert_importance_weight(tmp_path, sampling, native_run.steps[0], cap=None, weight=1)


def test_the_server_shows_the_version_of_nccl_that_it_shares_with_the_tests(server):
    if not torch.distributed.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    assert served_nccl_version(Server(server.url, "unused", RolloutSettings())) == nccl_version()


def test_a_sample_that_the_servers_context_cuts_short_is_refused(tmp_path, sampling):
    (tmp_path / "long.jsonl").write_text(json.dumps({"prompt": "a" * 485}))
    settings = {
        "data.train": str(tmp_path / "long.jsonl"),
        "rollout.min_new_tokens": 30,
        "rollout.max_new_tokens": 30,
        "train.prompts_per_step": 1,
    }
    train(tmp_path, sampling | settings).refused("long.jsonl", "--max-model-len")


@pytest.mark.parametrize(
    ("loss", "ranks"),
    [
        pytest.param(SAMPLED_TOKEN, 1, id="sampled token"),
        pytest.param(TEACHERS_TOP_K, 1, id="teacher's top-k"),
        pytest.param(STUDENTS_TOP_K, 1, id="student's top-k"),
        pytest.param({"loss.top_k": 20, "loss.top_k_tail": False, "loss.temperature": 2}, 1, id="no tail"),
        pytest.param(SAMPLED_TOKEN | WEIGHTED_BY_TEACHER | {"train.prompts_per_step": 1}, 2, id="an idle rank"),
    ],
)
def test_a_served_teacher_teaches_as_a_local_one(tmp_path, teaching, loss, ranks):
    settings = teaching | loss
    served_run = train(tmp_path, settings, ranks).succeeded()
    assert_taught_as_locally(served_run, train_with_local_teacher(tmp_path, settings), settings)


def test_a_run_with_a_served_teacher_resumes_with_a_sharded_one(tmp_path, teaching):
    settings = teaching | SAMPLED_TOKEN | {"train.steps": 3, "train.zero_stage": 3}
    train_until(2, tmp_path, settings, 2)
    resumed = train(tmp_path, settings | {"teacher.url": None, "teacher.placement": "sharded"}, 2).succeeded()
    assert_close(resumed, train(tmp_path / "whole", settings).succeeded())


@pytest.mark.parametrize("whose", ["student", "teacher"])
def test_a_served_teacher_gives_the_held_out_divergence_of_the_rows_that_it_can_read(tmp_path, teaching, whose):
    prompts = without_answers(teaching["data.train"])
    too_long = write_rows(tmp_path / "long.jsonl", [{"prompt": "x" * 600, "answer": "x"}])
    loss = {"top_k": 8, "top_k_by": whose}
    settings = teaching | {"data.eval": [prompts, too_long], "eval.max_new_tokens": 4, "loss": loss, "train.steps": 1}
    result = train(tmp_path, settings, ranks=2).succeeded()
    expected = naive_divergence(teaching["student.model"], teaching["teacher.model"], prompts, 4, **loss)
    assert result.evaluations[0]["eval/divergence"] == pytest.approx(expected, rel=1e-3)
    assert "The divergence leaves out 1 held-out example(s), first" in result.output
    output = command("eval", tmp_path, settings).succeeded().output
    assert f"from the teacher: {result.evaluations[0]['eval/divergence']:.4g}\n" in output
