"""A teacher behind vLLM's own server, against the same teacher on the ranks."""

import socket
from functools import partial

import httpx2
import pytest

from tests.support.files import copy_checkpoint, edited_json, read_rows, write_rows, write_rows_for
from tests.support.ranks import run_ranks, train, write_config
from tests.support.runs import assert_close, checkpoint_names
from tests.support.steps import around_each_step
from tests.support.vllm_server import ARGUMENTS, llava, text_model, vllm_server

STEPS = {"rollout.samples_per_prompt": 2, "rollout.max_new_tokens": 6, "train.prompts_per_step": 4, "train.steps": 2}
STEPS |= {"train.learning_rate": 0.01, "train.adam_epsilon": 1e-3, "train.max_tokens_per_micro_batch": 150}
SAMPLED, TOP_K = {"loss.sampled_token": True}, {"loss.top_k": 8}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    models = {"student.model": text_model(folder / "student"), "teacher.model": text_model(folder / "teacher", seed=1)}
    with vllm_server(models["teacher.model"], folder / "server.log", [*ARGUMENTS, "--max-logprobs=20"]) as url:
        yield STEPS | models | {"data.train": write_rows_for((), folder), "teacher.url": url}


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    """The teacher's head is the wider, and its further ids hold a tenth of the probability."""
    folder = tmp_path_factory.mktemp("vision")
    models = {"student.model": llava(folder / "student"), "teacher.model": llava(folder / "teacher", seed=1, head=304)}
    rows = [
        row
        for row in read_rows(write_rows_for(("image",), folder))
        if all(len(row.get(key, ())) < 2 for key in ("images", "teacher_images"))
    ]
    with vllm_server(models["teacher.model"], folder / "server.log") as url:
        yield STEPS | models | {"data.train": write_rows(folder / "single.jsonl", rows), "teacher.url": url}


def assert_equals_the_local_teacher(folder, settings, ranks=1):
    local = train(folder / "local", settings | {"teacher.url": None}).succeeded()
    served = train(folder, settings, ranks).succeeded()
    assert f"teacher on {settings['teacher.url']}" in served.output and served.rollouts == local.rollouts
    for name in ("loss", "grad_norm", "agreement/top1"):
        found, expected = ([step[name] for step in run.steps] for run in (served, local))
        assert found == pytest.approx(expected, rel=1e-3), name
        print(name, max(abs(ours - theirs) / (abs(theirs) or 1) for ours, theirs in zip(found, expected, strict=True)))
    ours, theirs = served.steps[0], local.steps[0]
    assert "entropy/teacher" not in ours
    if "loss.temperature" not in settings:  # merging ids never raises a divergence
        assert all(0 < ours[name] <= theirs[name] for name in ("kl/forward", "kl/reverse"))


def by_teacher(samples):
    return [sample.teacher_logprobs.exp() + 0.5 for sample in samples]


@pytest.mark.parametrize(
    ("loss", "ranks"),
    [
        (SAMPLED, 1),
        (TOP_K | {"loss.top_k_by": "teacher", "loss.beta": 0}, 1),
        (TOP_K | {"train.zero_stage": 3, "train.mini_batches": 2}, 2),
        ({"loss.top_k": 20, "loss.top_k_tail": False, "loss.temperature": 2}, 1),
        (SAMPLED | {"loss.token_weights": f"{__name__}:by_teacher", "train.prompts_per_step": 1}, 2),
    ],
    ids=["sampled token", "teacher's top-k", "student's top-k", "no tail", "token weights, and an idle rank"],
)
def test_text(tmp_path, text, loss, ranks):
    assert_equals_the_local_teacher(tmp_path, text | loss, ranks)


@pytest.mark.parametrize(
    "loss", [SAMPLED, TOP_K | {"loss.top_k_by": "teacher"}, TOP_K], ids=["sampled", "teacher", "student"]
)
def test_images_and_a_wider_head(tmp_path, vision, loss):
    assert_equals_the_local_teacher(tmp_path, vision | loss)
    assert any(row.get("images") for row in read_rows(vision["data.train"]))


def only_the_student_loads():
    from opsd.models import PretrainedModel

    load = PretrainedModel.load_model
    PretrainedModel.load_model = lambda side, *where: load(side, *where) if side.role == "student" else 1 / 0


def test_the_teachers_weights_are_not_needed(tmp_path, text):
    train(tmp_path, text | SAMPLED | {"train.steps": 1}, prepare=only_the_student_loads).succeeded()


def test_another_tokenizer_or_model_is_refused_at_the_start(tmp_path, text):
    settings, other = (
        text | SAMPLED | {"teacher.retries": 0},
        copy_checkpoint(text["student.model"], tmp_path / "other"),
    )
    with edited_json(f"{other}/tokenizer.json") as tokenizer:  # two ids change places, which no usual text shows
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["~"], vocabulary["|"] = vocabulary["|"], vocabulary["~"]
    swapped = {"student.model": other, "teacher.model": "self"}
    train(tmp_path / "a", settings | swapped).refused("(teacher.url) has another tokenizer")
    train(tmp_path / "b", settings | {"teacher.model": "self"}).refused("serves", "but teacher.model is")


@pytest.mark.parametrize("by", ["student", "teacher"])
def test_a_server_that_allows_too_few_log_probabilities(tmp_path, text, by):
    train(tmp_path, text | {"loss.top_k": 21, "loss.top_k_by": by}).refused("A trial prompt", "higher --max-logprobs")


def test_several_images_that_the_server_would_tile_otherwise(tmp_path, vision):
    rows = write_rows_for(("image",), tmp_path)
    train(tmp_path, vision | SAMPLED | {"data.train": rows}).refused("rows.jsonl", "teacher.url cannot score this row")


def lose_the_server_after(step, port):
    def wrapper(components, take, current):
        if current == step + 1 and components.world.rank == 1:
            components.models.served["teacher"].servers[0]._client.base_url = f"http://127.0.0.1:{port}"
        return take()

    around_each_step(wrapper)


def test_a_server_that_one_rank_loses_leaves_the_last_whole_step(tmp_path, text):
    settings = text | SAMPLED | {"train.steps": 3, "teacher.retries": 1, "train.zero_stage": 3}
    with socket.socket() as closed:  # bound, so that nothing else listens there
        closed.bind(("127.0.0.1", 0))
        failed = train(tmp_path, settings, 2, prepare=partial(lose_the_server_after, 2, closed.getsockname()[1]))
    failed.refused("(teacher.url) cannot be reached", "tried 2 time(s) (teacher.retries)", "Step 2 is saved")
    assert checkpoint_names(failed) == ["step-000002"]
    train(tmp_path, settings | {"teacher.model": text["student.model"]}).refused("teacher.model was")
    local = settings | {"teacher.url": None, "teacher.placement": "sharded"}
    assert_close(train(tmp_path, local, 2).succeeded(), train(tmp_path / "whole", settings).succeeded())


def test_the_probe_says_that_it_needs_weights(tmp_path, text):
    run_ranks(tmp_path, ["probe", "--config", write_config(tmp_path, text)]).refused("--teacher.url null")


def up_to_the_servers_length(row, samples):
    """With its sample, the first prompt has 511 tokens, the most that the server scores. Each other has 512."""
    empty_chat = [{"role": "user", "content": ""}]
    template_ids = samples[0].tokenizer.apply_chat_template(empty_chat, add_generation_prompt=True)["input_ids"]
    prompts = ["x" * (512 - len(template_ids) - len(sample.ids)) for sample in samples]
    return [prompts[0][:-1], *prompts[1:]]


def test_a_context_past_the_servers_length_is_left_out(tmp_path, text):
    settings = {
        "teacher.context": f"{__name__}:up_to_the_servers_length",
        "train.steps": 1,
        "train.prompts_per_step": 1,
    }
    (step,) = train(tmp_path, text | SAMPLED | settings).succeeded().steps
    assert step["context/teacher"] == step["context/teacher/too_long"] == 0.5


def test_a_server_whose_weights_a_run_has_replaced_is_no_teacher(tmp_path, text):
    def label(version):
        route = text["teacher.url"] + "/update_weight_version"
        httpx2.post(route, json={"new_version": version}, trust_env=False).raise_for_status()

    label("of an earlier run")
    try:
        train(tmp_path, text | SAMPLED).refused("has had its weights replaced")
    finally:
        label("default")
