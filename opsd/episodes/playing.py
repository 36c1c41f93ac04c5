"""Plays episodes: begins them, decides what follows each turn that an engine samples, and collects their rewards."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from opsd.config import RolloutSettings
from opsd.episodes.environments import Environments
from opsd.episodes.hosts import Host, Pending, Results
from opsd.errors import UserError, blame
from opsd.models import Family, encode_observation, read_turn
from opsd.rollout import turn_seed
from opsd.types import (
    EpisodeRecord,
    Example,
    Exchange,
    FinishReason,
    Observation,
    Prompt,
    Replies,
    Trajectory,
    Transcript,
)

PromptFor = Callable[[int, Observation | None], Prompt]  # from an example's index and an episode's opening


class PlayedEpisode:
    """The `Episode` that an engine plays. It keeps the sampled ids, and only ever appends to them."""

    def __init__(
        self,
        host: Host,
        family: Family,
        prompt: Prompt,
        opening: Observation | None,
        seed: int,
        settings: RolloutSettings,
    ) -> None:
        assert prompt.view is not None
        self.host = host
        self.prompt = prompt
        self.transcript = Transcript.of(())
        self._family = family
        self._view = prompt.view
        self._opening = opening
        self._seed = seed
        self._settings = settings
        self._exchanges: list[Exchange] = []
        self._sampler_logprobs: tuple[float, ...] = ()  # of a server's turns, which come before any that are local
        self._last_read = prompt
        self._results: Pending[Results] | None = None
        self._user_turn: Pending[Observation | None] | None = None
        self._finish_reason: FinishReason | None = None
        self._dropped_observation = False

    @property
    def turn_seed(self) -> int:
        return turn_seed(self._seed, len(self._exchanges))

    @property
    def turn_cap(self) -> int:
        return min(self._room, self._settings.max_turn_tokens or self._room)

    def end_turn(self, turn: Trajectory) -> Future[Any]:
        with blame(self.prompt.origin):
            exchange = read_turn(self._family, self._view, self._last_read, turn, is_first=not self._exchanges)
        self._exchanges.append(exchange)
        self._sampler_logprobs += turn.sampler_logprobs or ()
        self.transcript = self.transcript.with_turn(turn.ids)

        self._results = None
        self._user_turn = None
        if not exchange.reply.calls and self.host.has_step:
            # It is told even the last turn, since that move can decide the reward.
            self._user_turn = self.host.step(exchange.text)
            return self._user_turn.future
        if exchange.reply.calls and self._reached_cap is None:  # as in TRL, a call is run only if it can be answered
            self._results = self.host.call(exchange.reply.calls)
            return self._results.future
        nothing: Future[None] = Future()
        nothing.set_result(None)
        return nothing

    def observe(self) -> Prompt | None:
        exchange = self._exchanges[-1]
        observation = None
        if self._results:
            results = self._results.result()
            observation = results.observation
            exchange = replace(exchange, results=results.succeeded)
            self._exchanges[-1] = exchange
        elif self._user_turn:
            observation = self._user_turn.result()
        self._finish_reason = self._why_ended(exchange, observation)
        if self._finish_reason:
            return None

        exchange = replace(exchange, observation=observation)
        with blame(f"{self.prompt.origin}: the observation after turn {len(self._exchanges)}"):
            encoded = encode_observation(self._family, self._view, exchange, self._room)
        encoded = replace(encoded, origin=self.prompt.origin)
        self._dropped_observation = len(encoded) > self._room  # one that would pass the cap is dropped whole
        if not self._dropped_observation:
            self._exchanges[-1] = exchange
            self.transcript = self.transcript.with_observation(encoded)
            self._last_read = encoded
            if self._room:
                return encoded
        self._finish_reason = FinishReason.LENGTH
        return None

    def trajectory(self, reward: float | None) -> Trajectory:
        """Return the trajectory of an episode that has ended."""
        assert self._finish_reason is not None
        logprobs = self._sampler_logprobs or None
        record = EpisodeRecord(self._opening, tuple(self._exchanges), reward, self._dropped_observation)
        return Trajectory(self.transcript.ids, self.transcript.loss_mask, self._finish_reason, logprobs, record)

    @property
    def _room(self) -> int:
        return self._settings.max_new_tokens - len(self.transcript)

    @property
    def _reached_cap(self) -> FinishReason | None:
        """The cap that allows no further turn, if any."""
        if not self._room:
            return FinishReason.LENGTH
        if len(self._exchanges) == self._settings.max_turns:
            return FinishReason.TURNS
        return None

    def _why_ended(self, exchange: Exchange, observation: Observation | None) -> FinishReason | None:
        """Tell why the episode ends after this turn, or return None if it goes on to read the observation."""
        if exchange.finish_reason is FinishReason.LENGTH and not self._room:
            return FinishReason.LENGTH
        if observation or exchange.reply.calls:
            return self._reached_cap
        return FinishReason.ENVIRONMENT if self.host.has_step else exchange.finish_reason


def begin_episodes(
    environments: Environments,
    family: Family,
    examples: Sequence[Example],
    seeds: Sequence[Sequence[int]],
    prompt_for: PromptFor,
    settings: RolloutSettings,
) -> list[list[PlayedEpisode]]:
    """Reset an environment for each of each example's seeds, and return the episodes by example.

    Their environments stay as the episodes leave them until the next call, so that reward functions can read them.
    """
    starts = [(index, seed) for index, group_seeds in enumerate(seeds) for seed in group_seeds]
    hosts = environments.hosts([examples[index] for index, _ in starts])
    resets = [host.reset() for host in hosts]
    prompts: dict[tuple[int, Observation | None], Prompt] = {}
    groups: list[list[PlayedEpisode]] = [[] for _ in examples]
    for (index, seed), host, reset in zip(starts, hosts, resets, strict=True):
        opening = reset.result()
        if (index, opening) not in prompts:
            prompts[index, opening] = prompt_for(index, opening)
            _check_prompt(prompts[index, opening], examples[index], opening, family, settings)
        groups[index].append(PlayedEpisode(host, family, prompts[index, opening], opening, seed, settings))
    return groups


def finish_episodes(groups: Sequence[Sequence[PlayedEpisode]]) -> list[tuple[Trajectory, ...]]:
    """Ask the environments of episodes that have ended for their rewards, all at once, and return the trajectories."""
    rewards = {episode: episode.host.reward() for group in groups for episode in group}
    return [tuple(episode.trajectory(rewards[episode].result()) for episode in group) for group in groups]


def replies_of(episodes: Sequence[PlayedEpisode], trajectories: Sequence[Trajectory]) -> Replies:
    """Return one row's episodes as graders read them."""
    records = [trajectory.episode for trajectory in trajectories if trajectory.episode]
    prompt = episodes[0].prompt
    return Replies(
        texts=[record.exchanges[-1].text for record in records],
        ids=[trajectory.ids for trajectory in trajectories],
        image_size=prompt.images[0].size if prompt.view and prompt.view.images else None,
        episodes=records,
        environments=[episode.host.environment for episode in episodes],
    )


def _check_prompt(
    prompt: Prompt, example: Example, opening: Observation | None, family: Family, settings: RolloutSettings
) -> None:
    """Check a prompt again, since the rows were checked before `reset` had added to it."""
    if not (opening or example.student.media or any(message.text.strip() for message in example.student.messages)):
        raise UserError(
            f"{example.origin}: the row has no prompt, and the environment's reset returned none. Name the prompt's "
            "column in data.columns, or build it with data.prompt_template."
        )
    if len(prompt) + settings.max_new_tokens > family.context_length:
        raise UserError(
            f"{prompt.origin}: with what the environment's reset returned, the prompt has {len(prompt)} tokens. With "
            f"the {settings.max_new_tokens} of max_new_tokens, that is past its model's context of "
            f"{family.context_length}."
        )
