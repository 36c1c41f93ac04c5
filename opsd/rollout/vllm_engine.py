"""A `RolloutEngine` that asks vLLM servers, and trusts none of their answers unchecked."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from opsd.config import RolloutSettings
from opsd.errors import blame
from opsd.models import Backbone
from opsd.rollout.engine import RolloutEngine
from opsd.rollout.episode import Episode
from opsd.rollout.vocabulary import Vocabulary
from opsd.types import FinishReason, Prefill, Prompt, Trajectory
from opsd.vllm import GENERATE, Server, TryAgain, at_once, request_inputs, require_same_ids

log = logging.getLogger(__name__)

# A request's samples share one upload of its images. A server refuses more of them than its --max-num-seqs.
_SAMPLES_A_REQUEST = 8
_MOST_BIASES = 1024  # vLLM's limit


class VllmEngine:
    def __init__(
        self, servers: Sequence[Server], local: RolloutEngine, vocabulary: Vocabulary, head_width: int
    ) -> None:
        """`local` samples the prompts that a request cannot express."""
        self.servers = servers
        self._local = local
        self._stop_ids = vocabulary.stop_ids
        barred = [*vocabulary.placeholder_ids, *range(vocabulary.width, head_width)]
        self._barred = [token for token in dict.fromkeys(barred) if token < head_width]
        self._has_warned = False
        self.version = ""  # of the weights that the servers must have

    @property
    def backbone(self) -> Backbone:
        return self._local.backbone

    def sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        settings: RolloutSettings,
        prefill: Prefill | None = None,
    ) -> list[tuple[Trajectory, ...]]:
        inputs = [self._inputs(prompt) for prompt in prompts]
        local_numbers = [number for number in range(len(prompts)) if inputs[number] is None]
        local_prompts = [prompts[number] for number in local_numbers]
        local_seeds = [seeds[number] for number in local_numbers]
        local_groups = self._local.sample(local_prompts, local_seeds, settings, prefill)
        groups = dict(zip(local_numbers, local_groups, strict=True))

        def ask(request: tuple[int, int]) -> list[Trajectory]:
            number, first_sample = request
            server = self.servers[number % len(self.servers)]
            request_seeds = seeds[number][first_sample : first_sample + _SAMPLES_A_REQUEST]
            body = {"model": server.model_id, "return_token_ids": True, **(inputs[number] or {})}
            body["sampling_params"] = self._parameters(request_seeds, settings)
            with blame(prompts[number].origin):
                trajectories = server.with_retries(partial(self._generate, server, body, prompts[number], settings))
            return trajectories if settings.temperature else trajectories * len(request_seeds)

        requests = []
        if self.backbone.sequence_group.rank == 0:  # of a sequence group, only the first rank's samples are used
            for number in range(len(prompts)):
                if number not in groups:
                    requests += [(number, first) for first in range(0, len(seeds[number]), _SAMPLES_A_REQUEST)]
        for (number, _), trajectories in zip(requests, at_once(ask, requests), strict=True):
            groups[number] = (*groups.get(number, ()), *trajectories)
        return [groups.get(number, ()) for number in range(len(prompts))]

    def play(self, episodes: Sequence[Episode], settings: RolloutSettings, prefill: Prefill | None = None) -> None:
        for episode in episodes:
            while True:
                history = episode.prompt.followed_by(episode.transcript)
                ((turn,),) = self.sample([history], [[episode.turn_seed]], settings.for_turn(episode.turn_cap))
                episode.end_turn(turn).result()
                if episode.observe() is None:
                    break

    def _inputs(self, prompt: Prompt) -> dict[str, Any] | None:
        if (inputs := request_inputs(self.backbone.family, prompt)) is None and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{prompt.origin} is sampled by the native engine, as any like it will be: vLLM would process "
                "its video, its several images or its image budget otherwise."
            )
        return inputs

    def _parameters(self, seeds: Sequence[int], settings: RolloutSettings) -> dict[str, Any]:
        """Each is stated, so that no generation config applies."""
        return {
            "n": len(seeds) if settings.temperature else 1,  # it refuses several greedy samples
            "seed": seeds[0] % 2**62,  # the others get the numbers that follow
            "temperature": settings.temperature,
            "top_k": settings.top_k or 0,
            "top_p": settings.top_p,
            "min_tokens": settings.min_new_tokens,
            "max_tokens": settings.max_new_tokens,
            "ignore_eos": True,
            "stop_token_ids": self._stop_ids,
            "stop": settings.stop,
            "detokenize": bool(settings.stop),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "logit_bias": dict.fromkeys(self._barred[:_MOST_BIASES], -100),
            "logprobs": 0,
        }

    def _generate(
        self, server: Server, body: dict[str, Any], prompt: Prompt, settings: RolloutSettings
    ) -> list[Trajectory]:
        answer = server.call_once(GENERATE, body)
        require_same_ids(server, answer, prompt.ids.tolist())
        choices = sorted(answer.get("choices", ()), key=lambda choice: choice["index"])
        if len(choices) != body["sampling_params"]["n"]:
            raise TryAgain(f"gave {len(choices)} of {body['sampling_params']['n']} samples")
        return [self._checked(server, choice, settings) for choice in choices]

    def _checked(self, server: Server, choice: dict[str, Any], settings: RolloutSettings) -> Trajectory:
        """Read one of a server's choices, and refuse it if the student could not have sampled it."""
        ids = tuple(choice["token_ids"] or ())
        reason = choice["finish_reason"]
        if reason not in ("stop", "length") or not ids:
            raise TryAgain(f"gave up on a sample ({reason})")
        if reason == "length" and len(ids) < settings.max_new_tokens:
            raise server.error(
                f"cut a sample at {len(ids)} tokens, short of rollout.max_new_tokens. Raise its --max-model-len"
            )
        if {span["version"] for span in choice.get("weight_versions") or ()} != {self.version}:
            raise server.error(
                "sampled with stale weights: it has restarted since it was sent this step's, or another run uses it"
            )
        if barred := set(ids).intersection(self._barred):
            raise server.error(f"sampled id {min(barred)}, which is a placeholder or past the tokenizer")
        logprobs = tuple(entry["logprob"] for entry in choice["logprobs"]["content"])
        if len(logprobs) != len(ids):
            raise TryAgain(f"gave {len(logprobs)} log-probabilities for a sample of {len(ids)} tokens")
        return Trajectory.unmasked(ids, FinishReason.of(ids, self._stop_ids, settings.max_new_tokens), logprobs)
