"""Settings and checks for runs against vLLM's own server, which samples for the student or scores as a teacher."""

import socket
from contextlib import contextmanager
from dataclasses import replace

import httpx2
import pytest
import torch

from opsd.rollout import VllmEngine
from tests.support import games
from tests.support.episode_oracle import sampled_turns
from tests.support.oracle import load_plain
from tests.support.ranks import train

# Large steps, so that a server with the last step's weights would sample otherwise.
GREEDY_STEPS = {
    "rollout.temperature": 0,
    "rollout.samples_per_prompt": 2,
    "rollout.max_new_tokens": 8,
    "train.steps": 3,
    "train.prompts_per_step": 4,
    "train.learning_rate": 0.02,
    "train.adam_epsilon": 1e-3,
    "train.warmup_steps": 0,
}
SCORED_STEPS = {
    "rollout.samples_per_prompt": 2,
    "rollout.max_new_tokens": 6,
    "train.steps": 2,
    "train.prompts_per_step": 4,
    "train.learning_rate": 0.01,
    "train.adam_epsilon": 1e-3,
    "train.max_tokens_per_micro_batch": 150,
}
ONE_STEP = {"train.steps": 1}
SAMPLED_TOKEN = {"loss.sampled_token": True}
TEACHERS_TOP_K = {"loss.top_k": 8, "loss.top_k_by": "teacher"}
STUDENTS_TOP_K = {"loss.top_k": 8, "loss.top_k_by": "student"}
WEIGHTED_BY_TEACHER = {"loss.token_weights": f"{__name__}:weights_by_teacher"}

LOGPROB_SHIFT = 0.1


class Thumbnails(games.Echo):
    """Shows a picture after each turn but the second. They are small, so that an episode fits the server's context."""

    def _answer(self, checksum):
        text = {"type": "text", "text": super()._answer(checksum)}
        if len(self.replies) == 2:
            return [text]
        return [*({"type": "image", "image": thumbnail} for thumbnail in self._thumbnails(checksum)), text]

    def _thumbnails(self, checksum):
        return [games.picture(checksum).resize((20 + checksum % 20, 24))]


class Pairs(Thumbnails):
    """Shows two pictures at once after the third turn, which vLLM would tile otherwise than LLaVA-OneVision does."""

    def _thumbnails(self, checksum):
        return super()._thumbnails(checksum) * (2 if len(self.replies) == 3 else 1)


def playing(environment, folder, turns):
    """Return the settings for a step that plays a row for each number of turns."""
    return {
        "data.train": games.write_game_rows(folder, turns, with_images=issubclass(environment, Thumbnails)),
        "data.media_root": None,
        "rollout.environment": f"{environment.__module__}:{environment.__name__}",
        "rollout.samples_per_prompt": 1,
        "rollout.max_new_tokens": 340,
        "rollout.max_turn_tokens": 4,
        "train.prompts_per_step": len(turns),
        "train.max_tokens_per_micro_batch": 600,
        "train.steps": 1,
    }


def get(url, path):
    return httpx2.get(url + path, timeout=120, trust_env=False).raise_for_status().json()


def post(url, path, **body):
    return httpx2.post(url + path, json=body, timeout=120, trust_env=False).raise_for_status()


def load_weights(url, model):
    post(url, "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(model)})
    for cache in ("prefix", "encoder", "mm"):
        post(url, f"/reset_{cache}_cache")


def restore_server(url, model):
    """Give a server the weights and the label that it started with, so that it can be a teacher after any run."""
    load_weights(url, model)
    post(url, "/update_weight_version", new_version="default")


@contextmanager
def unreachable_url():
    """Give an address on loopback that refuses connections. Its port is bound, so that nothing else listens there."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def train_natively(folder, settings):
    return train(folder / "native", settings | {"rollout.engine": "native", "rollout.url": None}).succeeded()


def train_with_local_teacher(folder, settings):
    return train(folder / "local", settings | {"teacher.url": None}).succeeded()


def sampled_tokens(result):
    return [(row["step"], row["id"], row["completion_ids"]) for row in result.rollouts]


def by_step(result, metric):
    return [step[metric] for step in result.steps]


def assert_trained_as_natively(served_run, native_run):
    assert sampled_tokens(served_run) == sampled_tokens(native_run)
    assert by_step(served_run, "loss") == pytest.approx(by_step(native_run, "loss"), rel=1e-4)
    for step in served_run.steps:
        assert 0 < step["vllm/logprob_gap"] <= step["vllm/logprob_gap_max"] < 1e-3


def assert_played_as_natively(served_run, native_run, turns):
    """`turns` are those of each episode, in any order."""
    assert_trained_as_natively(served_run, native_run)
    assert served_run.rollouts == native_run.rollouts
    assert sorted(len(sampled_turns(rollout)) for rollout in served_run.rollouts) == sorted(turns)


def assert_server_loads_final(url, final_model, initial_model):
    """Check that the server gives a token the trained model's log-probability once it has loaded `final/`."""
    prompt = list(b"How many?")
    parameters = {"temperature": 0, "max_tokens": 1, "logprobs": 0}
    load_weights(url, final_model)
    (choice,) = post(url, "/inference/v1/generate", token_ids=prompt, sampling_params=parameters).json()["choices"]

    def logprob_under(model):
        logits = load_plain(model)(input_ids=torch.tensor([prompt])).logits[0, -1]
        return logits.log_softmax(-1)[choice["token_ids"][0]].item()

    trained_logprob = pytest.approx(logprob_under(final_model), abs=1e-4)
    assert choice["logprobs"]["content"][0]["logprob"] == trained_logprob
    assert logprob_under(initial_model) != trained_logprob


def shift_the_servers_logprobs():
    checked = VllmEngine._validate_choice

    def shifted(*arguments):
        trajectory = checked(*arguments)
        logprobs = tuple(logprob - LOGPROB_SHIFT for logprob in trajectory.sampler_logprobs)
        return replace(trajectory, sampler_logprobs=logprobs)

    VllmEngine._validate_choice = shifted


def assert_importance_weight(folder, settings, native_step, cap, weight):
    """Check that a step's loss and gradient grow by `weight` when the server's log-probabilities are too low."""
    settings = settings | ONE_STEP | {"rollout.importance_cap": cap}
    (step,) = train(folder, settings, prepare=shift_the_servers_logprobs).succeeded().steps
    expected = {
        "vllm/logprob_gap": LOGPROB_SHIFT,
        "loss": native_step["loss"] * weight,
        "grad_norm": native_step["grad_norm"] * weight,
    }
    if cap:
        expected["vllm/importance_mean"] = weight
        expected["vllm/importance_capped"] = float(weight == cap)
    assert expected == pytest.approx({name: step[name] for name in expected}, rel=1e-3)


def weights_by_teacher(samples):
    return [sample.teacher_logprobs.exp() + 0.5 for sample in samples]


def assert_taught_as_locally(served_run, local_run, settings):
    assert f"teacher on {settings['teacher.url']}" in served_run.output
    assert served_run.rollouts == local_run.rollouts
    for metric in ("loss", "grad_norm", "agreement/top1"):
        assert by_step(served_run, metric) == pytest.approx(by_step(local_run, metric), rel=1e-3), metric
    served_step = served_run.steps[0]
    assert "entropy/teacher" not in served_step
    if "loss.temperature" not in settings:
        # The server's scores merge the unlikely ids, and merging never raises a divergence.
        for metric in ("kl/forward", "kl/reverse"):
            assert 0 < served_step[metric] <= local_run.steps[0][metric]
