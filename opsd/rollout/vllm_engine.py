"""The rollout engine that samples on vLLM servers, and validates every response."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from opsd.config import RolloutSettings
from opsd.errors import blame
from opsd.models import Backbone
from opsd.rollout.engine import RolloutEngine
from opsd.rollout.episode import Episode
from opsd.rollout.served_episodes import SampleRequest, ServedEpisodeLoop
from opsd.rollout.vocabulary import Vocabulary
from opsd.types import FinishReason, Prefill, Prompt, Trajectory
from opsd.vllm import (
    GENERATE_ROUTE,
    RequestInputs,
    RetryableError,
    Server,
    map_concurrently,
    request_inputs,
    request_pool,
    require_same_ids,
)

log = logging.getLogger(__name__)

# The samples of a request share one upload of its images, but a server rejects more of them than its --max-num-seqs.
_SAMPLES_PER_REQUEST = 8
_MAX_LOGIT_BIASES = 1024  # vLLM's limit


class VllmEngine:
    """A `RolloutEngine` that sends its prompts to vLLM servers.

    A prompt whose media vLLM would process differently from opsd falls back to a local engine.

    Attributes:
        servers: The servers, which take the prompts in turn.
        version: The label of the student's current weights. A sample from any other version is rejected.
    """

    def __init__(
        self, servers: Sequence[Server], local: RolloutEngine, vocabulary: Vocabulary, head_width: int
    ) -> None:
        """Set up the engine, with `local` as the fallback. `head_width` is the number of rows of the LM head."""
        self.servers = servers
        self._local = local
        self._stop_ids = vocabulary.stop_ids
        suppressed_ids = [*vocabulary.placeholder_ids, *range(vocabulary.width, head_width)]
        self._suppressed_ids = [token for token in dict.fromkeys(suppressed_ids) if token < head_width]
        self._has_warned = False
        self.version = ""

    @property
    def backbone(self) -> Backbone:
        """The local copy of the model that the servers run."""
        return self._local.backbone

    def sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        settings: RolloutSettings,
        prefill: Prefill | None = None,
    ) -> list[tuple[Trajectory, ...]]:
        """Sample a group of completions for each prompt, one per seed, by concurrent requests to the servers.

        Prompts that vLLM cannot reproduce are sampled first, by the local engine. Under sequence parallelism only the
        first rank of a sequence group sends requests, and the other ranks get empty groups for those prompts.
        """
        inputs = [self._to_inputs(prompt) for prompt in prompts]
        local_indices = [index for index in range(len(prompts)) if inputs[index] is None]
        local_prompts = [prompts[index] for index in local_indices]
        local_seeds = [seeds[index] for index in local_indices]
        local_groups = self._local.sample(local_prompts, local_seeds, settings, prefill)
        groups = dict(zip(local_indices, local_groups, strict=True))

        requests = []
        prompt_indices = []  # one for each request
        for index, prompt_inputs in enumerate(inputs):
            # Of a sequence group, only the first rank's samples are used.
            if prompt_inputs is None or self.backbone.sequence_group.rank > 0:
                continue
            server = self._server_for(index)
            for start in range(0, len(seeds[index]), _SAMPLES_PER_REQUEST):
                request_seeds = seeds[index][start : start + _SAMPLES_PER_REQUEST]
                prompt_indices.append(index)
                requests.append(SampleRequest(server, prompt_inputs, request_seeds, settings, prompts[index].origin))

        responses = map_concurrently(self._send_request, requests)
        for index, trajectories in zip(prompt_indices, responses, strict=True):
            groups[index] = groups.get(index, ()) + tuple(trajectories)
        return [groups.get(index, ()) for index in range(len(prompts))]

    def play(self, episodes: Sequence[Episode], settings: RolloutSettings, prefill: Prefill | None = None) -> None:
        """Sample the turns of every episode on the servers, until it ends.

        The local engine takes over an episode from the first prompt or observation that vLLM cannot reproduce.
        """
        distinct_prompts = dict.fromkeys(episode.prompt for episode in episodes)
        server_by_prompt = {prompt: self._server_for(index) for index, prompt in enumerate(distinct_prompts)}
        inputs_by_prompt = {prompt: self._to_inputs(prompt) for prompt in distinct_prompts}

        local_episodes = []
        with request_pool(len(episodes)) as pool:
            loop = ServedEpisodeLoop(pool, self._send_request, self._to_inputs, settings)
            for episode in episodes:
                prompt_inputs = inputs_by_prompt[episode.prompt]
                if prompt_inputs is None:
                    local_episodes.append(episode)
                else:
                    loop.begin(episode, server_by_prompt[episode.prompt], prompt_inputs)
            local_episodes += loop.finish()
        if local_episodes:
            self._local.play(local_episodes, settings, prefill)

    def _server_for(self, prompt_index: int) -> Server:
        """Choose a prompt's server by round robin. All of its samples go there, so that it is prefilled only once."""
        return self.servers[prompt_index % len(self.servers)]

    def _to_inputs(self, prompt: Prompt) -> RequestInputs | None:
        """Convert a prompt or an observation to request inputs.

        Returns None if vLLM would process its media differently from opsd, and warns the first time that this happens.
        """
        inputs = request_inputs(self.backbone.family, prompt)
        if inputs is None and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{prompt.origin} is sampled by the native engine, as any like it will be: vLLM would process "
                "the video, the several images or the image budget of its prompt or of an observation otherwise."
            )
        return inputs

    def _send_request(self, request: SampleRequest) -> list[Trajectory]:
        """Send a request to its server, with retries, and return one sample per seed. An error names the data row."""
        with blame(request.origin):
            trajectories = request.server.with_retries(partial(self._generate, request))
        if request.settings.temperature:
            return trajectories
        # Greedy samples are all equal, so only one was requested.
        return trajectories * len(request.seeds)

    def _sampling_params(self, seeds: Sequence[int], settings: RolloutSettings) -> dict[str, Any]:
        """Translate the rollout settings to vLLM's `SamplingParams`.

        Every parameter is set explicitly, so that the model's generation config does not apply.
        """
        return {
            "n": len(seeds) if settings.temperature else 1,  # vLLM rejects several greedy samples
            "seed": seeds[0] % 2**62,  # vLLM seeds the other samples with the numbers that follow
            "temperature": settings.temperature,
            "top_k": settings.top_k or 0,
            "top_p": settings.top_p,
            "repetition_penalty": settings.repetition_penalty,
            "min_tokens": settings.min_new_tokens,
            "max_tokens": settings.max_new_tokens,
            "ignore_eos": True,
            "stop_token_ids": self._stop_ids,
            "stop": settings.stop,
            "detokenize": bool(settings.stop),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "logit_bias": dict.fromkeys(self._suppressed_ids[:_MAX_LOGIT_BIASES], -100),
            "logprobs": 0,
        }

    def _generate(self, request: SampleRequest) -> list[Trajectory]:
        """Make one attempt at a request, and return its validated samples. Raise `RetryableError` if any is missing."""
        server = request.server
        sampling_params = self._sampling_params(request.seeds, request.settings)
        response = server.call_once(GENERATE_ROUTE, request.inputs.body(server, sampling_params))
        require_same_ids(server, response, request.inputs)

        choices = sorted(response.get("choices", ()), key=lambda choice: choice["index"])
        if len(choices) != sampling_params["n"]:
            raise RetryableError(f"gave {len(choices)} of {sampling_params['n']} samples")
        return [self._validate_choice(server, choice, request.settings) for choice in choices]

    def _validate_choice(self, server: Server, choice: dict[str, Any], settings: RolloutSettings) -> Trajectory:
        """Validate one choice of a server's response, and convert it to a `Trajectory` with its logprobs.

        Raises:
            RetryableError: If the server aborted the sample, or its logprobs are incomplete.
            UserError: If the student could not have sampled it: it was cut off early, came from stale weights, or has a
                suppressed token.
        """
        ids = tuple(choice["token_ids"] or ())
        reason = choice["finish_reason"]
        if reason not in ("stop", "length") or not ids:
            raise RetryableError(f"gave up on a sample ({reason})")
        if reason == "length" and len(ids) < settings.max_new_tokens:
            raise server.error(
                f"cut a sample at {len(ids)} tokens, short of rollout.max_new_tokens. Raise its --max-model-len"
            )

        weight_versions = {span["version"] for span in choice.get("weight_versions") or ()}
        if weight_versions != {self.version}:
            raise server.error(
                "sampled with stale weights: it has restarted since it was sent this step's, or another run uses it"
            )
        forbidden_ids = set(ids).intersection(self._suppressed_ids)
        if forbidden_ids:
            raise server.error(f"sampled id {min(forbidden_ids)}, which is a placeholder or past the tokenizer")

        logprobs = tuple(entry["logprob"] for entry in choice["logprobs"]["content"])
        if len(logprobs) != len(ids):
            raise RetryableError(f"gave {len(logprobs)} log-probabilities for a sample of {len(ids)} tokens")
        finish_reason = FinishReason.of(ids, self._stop_ids, settings.max_new_tokens)
        return Trajectory.unmasked(ids, finish_reason, logprobs)
