"""The state of a prompt and of its samples while an engine generates them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from opsd.rollout.repetition import SeenIds
from opsd.types import Prefill, Prompt, Transcript

_EMPTY_TRANSCRIPT = Transcript.of(())


@dataclass(eq=False)
class SampleState:
    """A completion that is being generated, or an episode with its current turn.

    The sample's sequence is its request's prompt, then `history`, then those of `ids` that are not in the prompt. When
    a sample is preempted, everything that it has so far becomes the prompt of a new request.

    Attributes:
        seed: The seed of the completion or of the current turn.
        ids: The tokens of the completion or of the current turn.
        num_ids_in_prompt: How many of the first `ids` a preemption has moved into the prompt.
        has_ended: Whether the completion or the current turn has its last token.
        cap: The maximum length of `ids`. For a turn it can be below `rollout.max_new_tokens`.
        turn_start: The number of tokens in the episode's earlier turns and observations.
        history: The earlier turns and observations, except those that a preemption has moved into the prompt.
        positions_saved: How many fewer positions than tokens `history` takes. Some models' images share positions.
        seen_ids: The ids that the repetition penalty applies to, or None if there is no penalty.
        num_ids_in_seen: How many of the first `ids` have been added to `seen_ids`.
    """

    seed: int
    ids: list[int] = field(default_factory=list)
    num_ids_in_prompt: int = 0
    has_ended: bool = False
    cap: int = sys.maxsize
    turn_start: int = 0
    history: Transcript = _EMPTY_TRANSCRIPT
    positions_saved: int = 0
    seen_ids: SeenIds | None = None
    num_ids_in_seen: int = 0

    @property
    def length(self) -> int:
        """The number of tokens that count towards `rollout.max_new_tokens`: all turns and observations so far."""
        return self.turn_start + len(self.ids)

    @property
    def num_cached_tokens(self) -> int:
        """The number of tokens after the prompt that are in the KV cache.

        The last sampled token is not among them, since it is the input of the next decode step.
        """
        return len(self.history.ids) + len(self.ids) - self.num_ids_in_prompt - 1

    @property
    def next_offset(self) -> int:
        """The position of the next input token, counted from the end of the request's prompt."""
        return self.num_cached_tokens - self.positions_saved

    def update_seen(self) -> SeenIds:
        """Add the newly sampled ids to the set that the repetition penalty applies to, and return that set."""
        assert self.seen_ids is not None, "it was begun without a repetition penalty"
        self.seen_ids = self.seen_ids.with_ids(self.ids[self.num_ids_in_seen :])
        self.num_ids_in_seen = len(self.ids)
        return self.seen_ids

    def begin_turn(self, observation: Prompt, seed: int, cap: int) -> None:
        """Move the finished turn and its observation into the history, and start a turn of at most `cap` tokens."""
        if self.seen_ids is not None:
            self.seen_ids = self.update_seen().with_ids(observation.ids.tolist())
            self.num_ids_in_seen = 0
        self.history = self._tokens_after_prompt().with_observation(observation)
        self.positions_saved += len(observation) - observation.next_position
        self.turn_start = self.length + len(observation)

        self.seed = seed
        self.cap = cap
        self.ids = []
        self.num_ids_in_prompt = 0
        self.has_ended = False

    def fold_into_prompt(self, prompt: Prompt) -> Prompt:
        """Return `prompt` extended by all of the sample's tokens, so that a preempted sample can be prefilled again.

        Afterwards the sample counts its cached tokens and positions from the end of the longer prompt.
        """
        longer_prompt = prompt.followed_by(self._tokens_after_prompt())
        self.history = _EMPTY_TRANSCRIPT
        self.positions_saved = 0
        self.num_ids_in_prompt = len(self.ids)
        return longer_prompt

    def _tokens_after_prompt(self) -> Transcript:
        """Return all that follows the request's prompt: the history, and then the rest of the current turn."""
        return self.history.with_turn(tuple(self.ids[self.num_ids_in_prompt :]))


@dataclass(eq=False)
class Request:
    """A prompt and the samples that continue it.

    Attributes:
        prompt: The prompt, whose KV cache pages the samples share.
        samples: The samples that still need those pages.
        shared_prefill: Returns the result of the forward pass that prefills this prompt together with others, and runs
            it on the first call. None for a preempted sample, which is prefilled alone, and once the prompt is cached.
    """

    prompt: Prompt
    samples: list[SampleState]
    shared_prefill: Callable[[], Prefill] | None = None
