"""Training against vLLM's own server: first as the student's sampler, and then as a teacher.

A server is slow to start, so one serves this whole file. Its model reads images, and has a wider head than the other
model here. The further ids hold a tenth of its probability.
"""

import math
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from opsd.models import PretrainedModel
from opsd.models.families.llava_onevision import LlavaOnevision
from opsd.rollout import VllmEngine
from opsd.step.weight_sync import WeightSync
from opsd.vllm import Server
from tests.support import checkpoints, games
from tests.support.checks.training.other_tokenizers import awkward_samples, write_scripted_task
from tests.support.checks.training.served_spans import check_logprobs_over_spans, served_by
from tests.support.checks.training.vllm_runs import (
    GREEDY_STEPS,
    LOGPROB_SHIFT,
    ONE_STEP,
    SAMPLED_TOKEN,
    SCORED_STEPS,
    STUDENTS_TOP_K,
    TEACHERS_TOP_K,
    WEIGHTED_BY_TEACHER,
    Thumbnails,
    assert_importance_weight,
    assert_played_as_natively,
    assert_server_loads_final,
    assert_taught_as_locally,
    assert_trained_as_natively,
    get,
    playing,
    post,
    restore_server,
    sampled_tokens,
    train_natively,
    train_with_local_teacher,
    unreachable_url,
)
from tests.support.files import copy_checkpoint, edited_json, read_rows, write_rows, write_rows_for
from tests.support.ranks import run_ranks, train, write_config
from tests.support.runs import checkpoint_names
from tests.support.steps import around_each_step
from tests.support.tokenizer_pairs import model_over, sentencepiece_tokenizer
from tests.support.vllm_server import ARGUMENTS, llava, vllm_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model = llava(folder / "served", seed=1, head=304)
    log = folder / "server.log"
    with vllm_server(model, log, [*ARGUMENTS, "--max-logprobs=20"]) as url:
        yield SimpleNamespace(url=url, model=model, log=log)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return llava(tmp_path_factory.mktemp("other"))


@pytest.fixture(scope="module")
def text_rows(tmp_path_factory):
    return write_rows_for((), tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def single_image_rows(rows):
    """The mixed rows in which neither side sees several images."""

    def has_several_images(row):
        return any(len(row.get(key, ())) > 1 for key in ("images", "teacher_images"))

    kept = [row for row in read_rows(rows) if not has_several_images(row)]
    assert any(row.get("images") for row in kept)
    return kept


# The server samples for the student.


@pytest.fixture(scope="module")
def sampling(server, other_model, text_rows):
    return GREEDY_STEPS | {
        "student.model": server.model,
        "teacher.model": other_model,
        "data.train": text_rows,
        "rollout.engine": "vllm",
        "rollout.url": server.url,
        "rollout.retries": 0,
    }


@pytest.fixture(scope="module")
def native_run(sampling, tmp_path_factory):
    return train_natively(tmp_path_factory.mktemp("native"), sampling)


@pytest.fixture(scope="module")
def with_media(sampling, tmp_path_factory):
    """Each step has every row, under a budget that shrinks the images or one that does not. The tower trains too."""
    return sampling | {
        "data.train": write_rows_for(("image", "frames"), tmp_path_factory.mktemp("media")),
        "data.image_token_budgets": [50, 2000],
        "train.prompts_per_step": 7,
        "student.freeze": [],
    }


@pytest.fixture(scope="module")
def media_run(with_media, tmp_path_factory):
    return train(tmp_path_factory.mktemp("served"), with_media).succeeded()


def test_three_greedy_steps_give_the_native_tokens_and_losses(tmp_path, with_media, media_run):
    assert len(media_run.steps) == 3
    assert_trained_as_natively(media_run, train_natively(tmp_path, with_media))


def test_the_run_says_once_that_videos_and_several_images_are_sampled_natively(media_run):
    assert media_run.output.count("sampled by the native engine") == 1


def test_the_weights_that_went_through_the_disk_are_deleted(media_run):
    assert (media_run.folder / ".vllm").is_dir()
    assert not list(media_run.folder.glob(".vllm/*.safetensors"))


def test_the_server_loads_the_final_model(server, media_run):
    assert_server_loads_final(server.url, media_run.folder / "final", server.model)


@pytest.mark.parametrize("environment", [games.Echo, Thumbnails], ids=["text", "images"])
def test_greedy_episodes_are_the_native_engines(tmp_path, sampling, environment):
    settings = sampling | playing(environment, tmp_path, turns=(4, 1, 3))
    served_run = train(tmp_path, settings).succeeded()
    assert "native engine" not in served_run.output
    assert_played_as_natively(served_run, train_natively(tmp_path, settings), turns=(4, 1, 3))
    has_pictures = any(checkpoints.IMAGE in rollout["completion_ids"] for rollout in served_run.rollouts)
    assert has_pictures == (environment is Thumbnails)


def test_a_repetition_penalty_gives_the_native_tokens_and_leaves_the_log_probabilities_alone(tmp_path, sampling):
    """The prompts and the observations have pictures."""
    settings = sampling | playing(Thumbnails, tmp_path, turns=(2,)) | {"rollout.max_turn_tokens": 6}
    penalised = settings | {"rollout.repetition_penalty": 1.5}
    served_run = train(tmp_path, penalised).succeeded()
    assert "native engine" not in served_run.output
    assert_played_as_natively(served_run, train_natively(tmp_path, penalised), turns=(2,))
    assert sampled_tokens(served_run) != sampled_tokens(train_natively(tmp_path / "unpenalised", settings))


def lose_the_sampler_in_step_3(unreachable):
    sample = VllmEngine.sample
    calls = []

    def failing(engine, *arguments):
        calls.append(None)
        if len(calls) == 3 and os.environ["RANK"] == "1":
            engine.servers[0]._client.base_url = unreachable
        return sample(engine, *arguments)

    VllmEngine.sample = failing


def test_lora_under_zero_3_trains_as_natively_until_one_rank_loses_the_server(tmp_path, sampling):
    settings = sampling | {"student.lora": {"r": 4}, "rollout.min_new_tokens": 5}
    with unreachable_url() as unreachable:
        prepare = partial(lose_the_sampler_in_step_3, unreachable)
        failed = train(tmp_path, settings | {"train.zero_stage": 3}, 2, prepare=prepare)
    failed.refused("(rollout.url) cannot be reached", "Step 2 is saved")
    assert_trained_as_natively(failed, train_natively(tmp_path, settings | {"train.steps": 2}))


def test_a_server_that_was_left_paused_ends_samples_at_more_stop_strings_than_vllms_default(
    tmp_path, server, sampling, native_run
):
    first_step = [row for row in native_run.rollouts if row["step"] == 1]
    letters = {letter for row in first_step for letter in row["text"][1:4] if letter.isascii()}
    stops = [*sorted(letters), *(f"end {number}" for number in range(4))]
    settings = sampling | ONE_STEP | {"rollout.stop": stops}
    post(server.url, "/pause")
    stopped = train(tmp_path, settings).succeeded()
    assert_trained_as_natively(stopped, train_natively(tmp_path, settings))
    assert [row["completion_ids"] for row in stopped.rollouts] != [row["completion_ids"] for row in first_step]
    assert get(server.url, "/is_paused") == {"is_paused": False}
    assert "POST /finish_weight_update" not in server.log.read_text()


def test_seeded_samples_repeat_differ_within_a_group_and_hold_no_barred_id(tmp_path, sampling):
    hot = {"rollout.temperature": 2, "rollout.samples_per_prompt": 10, "train.prompts_per_step": 2}
    first = sampled_tokens(train(tmp_path / "first", sampling | ONE_STEP | hot).succeeded())
    second = sampled_tokens(train(tmp_path / "second", sampling | ONE_STEP | hot).succeeded())
    assert first == second
    assert len({tuple(ids) for *_, ids in first}) >= 18
    tokens = {token for *_, ids in first for token in ids}
    assert max(tokens) < 261
    assert not tokens & {checkpoints.IMAGE, checkpoints.VIDEO}


@pytest.mark.parametrize(("cap", "weight"), [(2, math.exp(LOGPROB_SHIFT)), (1.05, 1.05)], ids=["below", "capped"])
def test_an_importance_weight_is_the_ratio_up_to_its_cap(tmp_path, sampling, native_run, cap, weight):
    assert_importance_weight(tmp_path, sampling, native_run.steps[0], cap, weight)


def send_only_the_first_weights():
    send = WeightSync._send_through_disk

    def send_once(*arguments):
        send(*arguments)
        WeightSync._send_through_disk = lambda *_: None

    WeightSync._send_through_disk = send_once


def test_stale_weights_stop_the_run_at_its_last_whole_step_from_which_it_resumes(tmp_path, sampling, native_run):
    train(tmp_path, sampling, prepare=send_only_the_first_weights).refused("In step 2", "stale", "Step 1 is saved")
    resumed = train(tmp_path, sampling).succeeded()
    assert_trained_as_natively(resumed, native_run)
    assert "native engine" not in resumed.output


def hand_the_server_to_another_run():
    begin = Server.begin_version
    Server.begin_version = lambda server, version: begin(server, "another run's")


def test_a_sample_from_another_runs_weights_is_refused(tmp_path, sampling):
    train(tmp_path, sampling, prepare=hand_the_server_to_another_run).refused("stale weights", "another run uses it")


def test_a_server_of_another_model_is_sent_no_weights(tmp_path, server, sampling, other_model):
    weight_info = get(server.url, "/weight_info")
    train(tmp_path, sampling | {"student.model": other_model}).refused(f"serves {server.model}", other_model)
    assert get(server.url, "/weight_info") == weight_info


def send_several_images():
    LlavaOnevision.tiles_images_singly = True


def test_a_prompt_that_the_server_reads_as_other_ids_is_refused(tmp_path, sampling, rows):
    result = train(tmp_path, sampling | {"data.train": rows}, prepare=send_several_images)
    result.refused("rows.jsonl", "reads this prompt as", "--mm-processor-kwargs")


def test_an_image_that_the_server_processes_otherwise_is_refused(tmp_path, sampling, rows):
    settings = {"data.train": rows, "student.processor": {"do_normalize": False}, "rollout.max_logprob_gap": 1e-3}
    train(tmp_path, sampling | settings).refused("In step 1", "rollout.max_logprob_gap")


# The server scores as a teacher.


@pytest.fixture
def teaching(tmp_path, server, other_model, rows, single_image_rows):
    restore_server(server.url, server.model)
    return SCORED_STEPS | {
        "student.model": other_model,
        "teacher.model": server.model,
        "teacher.url": server.url,
        "teacher.retries": 0,
        "data.train": write_rows(tmp_path / "single.jsonl", single_image_rows),
        "data.media_root": str(Path(rows).parent),
    }


def load_only_the_student():
    load = PretrainedModel.load_model

    def load_student(side, *arguments):
        assert side.role == "student"
        return load(side, *arguments)

    PretrainedModel.load_model = load_student


@pytest.mark.parametrize(
    "loss",
    [
        SAMPLED_TOKEN | WEIGHTED_BY_TEACHER,
        TEACHERS_TOP_K | {"loss.beta": 0},
        STUDENTS_TOP_K | {"teacher.span": ".(.+)."},
    ],
    ids=["sampled token, with token weights", "teacher's top-k", "student's top-k in a span"],
)
def test_a_served_teacher_teaches_as_a_local_one_and_its_weights_are_never_loaded(tmp_path, teaching, loss):
    settings = teaching | ONE_STEP | loss
    served_run = train(tmp_path, settings, prepare=load_only_the_student).succeeded()
    assert_taught_as_locally(served_run, train_with_local_teacher(tmp_path, settings), settings)


def test_a_served_teacher_scores_episodes_with_images_as_a_local_one(tmp_path, teaching):
    settings = teaching | STUDENTS_TOP_K | playing(Thumbnails, tmp_path, turns=(2, 4))
    served_run = train(tmp_path, settings).succeeded()
    assert all(checkpoints.IMAGE in rollout["completion_ids"] for rollout in served_run.rollouts)
    assert_taught_as_locally(served_run, train_with_local_teacher(tmp_path, settings), settings)


def test_a_served_teacher_of_another_vocabulary_teaches_over_spans_that_chunks_cut(tmp_path, server):
    restore_server(server.url, server.model)
    student = model_over(tmp_path / "student", sentencepiece_tokenizer())
    scripts = awkward_samples(student)[:4]
    settings = write_scripted_task(tmp_path, student, server.model, scripts) | served_by(server)
    check_logprobs_over_spans(tmp_path, settings | {"loss.chunk_tokens": 3}, scripts)
    top_k = settings | STUDENTS_TOP_K | {"loss.sampled_token": False}
    train(tmp_path / "top k", top_k).refused("another vocabulary", "Replace loss.top_k with loss.sampled_token")


def lose_the_teacher_in_step_2(unreachable):
    def wrapper(pipeline, take, step):
        if step == 2 and pipeline.world.rank == 1:
            pipeline.models.served["teacher"].servers[0]._client.base_url = unreachable
        return take()

    around_each_step(wrapper)


def test_a_run_whose_teacher_one_rank_loses_is_saved_and_resumes_with_that_model_only(tmp_path, teaching, other_model):
    """The student's top-k takes a pass of the student before each update, which ZeRO-3 makes a collective one."""
    settings = teaching | STUDENTS_TOP_K | {"train.mini_batches": 2}
    with unreachable_url() as unreachable:
        prepare = partial(lose_the_teacher_in_step_2, unreachable)
        failed = train(tmp_path, settings | {"train.zero_stage": 3}, 2, prepare=prepare)
    failed.refused("(teacher.url) cannot be reached", "teacher.retries", "Step 1 is saved")
    assert checkpoint_names(failed) == ["step-000001"]

    train(tmp_path, settings | {"teacher.model": other_model}).refused("teacher.model was")

    resumed = train(tmp_path, settings).succeeded()
    assert_taught_as_locally(resumed, train_with_local_teacher(tmp_path, settings), settings)


def test_a_teacher_with_another_tokenizer_is_refused_at_the_start(tmp_path, teaching, other_model):
    swapped = copy_checkpoint(other_model, tmp_path / "swapped")
    with edited_json(f"{swapped}/tokenizer.json") as tokenizer:  # two ids change places, which no usual text shows
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["~"], vocabulary["|"] = vocabulary["|"], vocabulary["~"]
    settings = teaching | SAMPLED_TOKEN | {"student.model": swapped, "teacher.model": "self"}
    train(tmp_path, settings).refused("(teacher.url) has another tokenizer")


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        (SAMPLED_TOKEN | {"teacher.model": "self"}, ["serves", "but teacher.model is"]),
        ({"loss.top_k": 21, "loss.top_k_by": "student"}, ["A trial prompt", "higher --max-logprobs"]),
        ({"loss.top_k": 21, "loss.top_k_by": "teacher"}, ["A trial prompt", "higher --max-logprobs"]),
    ],
    ids=["another model", "too few of the student's ids", "too few of its own ids"],
)
def test_a_server_that_cannot_be_this_teacher_is_refused_at_the_start(tmp_path, teaching, changes, phrases):
    train(tmp_path, teaching | changes).refused(*phrases)


def test_a_server_whose_weights_a_run_has_replaced_is_no_teacher(tmp_path, server, teaching):
    post(server.url, "/update_weight_version", new_version="of an earlier run")
    train(tmp_path, teaching | SAMPLED_TOKEN).refused("has had its weights replaced")


def test_several_images_that_the_teachers_server_would_tile_otherwise_are_refused(tmp_path, teaching, rows):
    result = train(tmp_path, teaching | SAMPLED_TOKEN | {"data.train": rows})
    result.refused("rows.jsonl", "teacher.url cannot score this row")


def test_the_probe_says_that_it_needs_the_teachers_weights(tmp_path, teaching):
    run_ranks(tmp_path, ["probe", "--config", write_config(tmp_path, teaching)]).refused("--teacher.url null")


def up_to_the_servers_length(row, samples):
    """With its sample, the first prompt has 511 tokens, the most that the server scores. Each other has 512."""
    empty_chat = [{"role": "user", "content": ""}]
    template_ids = samples[0].tokenizer.apply_chat_template(empty_chat, add_generation_prompt=True)["input_ids"]
    prompts = ["x" * (512 - len(template_ids) - len(sample.ids)) for sample in samples]
    return [prompts[0][:-1], *prompts[1:]]


def test_a_context_past_the_servers_length_is_left_out(tmp_path, teaching, text_rows):
    settings = {
        "teacher.context": f"{__name__}:up_to_the_servers_length",
        "data.train": text_rows,
        "train.prompts_per_step": 1,
    }
    (step,) = train(tmp_path, teaching | SAMPLED_TOKEN | ONE_STEP | settings).succeeded().steps
    assert step["context/teacher"] == step["context/teacher/too_long"] == 0.5
