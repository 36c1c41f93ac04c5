"""The rules of an episode: how it begins, what follows each turn that an engine samples, and when it ends."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from opsd.config import RolloutSettings
from opsd.episodes.calling import PendingWork
from opsd.episodes.environments import Environments
from opsd.episodes.executors import EpisodeExecutor, ToolResults
from opsd.errors import UserError, blame
from opsd.models import Family, decode_turn, encode_observation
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

# Encodes a prompt from an example's index and an opening, which is what the environment's `reset` returned.
PromptFor = Callable[[int, Observation | None], Prompt]


class PlayedEpisode:
    """The implementation of the `Episode` protocol over the user's tools and environment.

    It keeps the sampled token ids and only ever appends to them, so no turn is tokenized a second time.
    """

    def __init__(
        self,
        executor: EpisodeExecutor,
        family: Family,
        prompt: Prompt,
        opening: Observation | None,
        seed: int,
        settings: RolloutSettings,
    ) -> None:
        assert prompt.view is not None
        self.executor = executor
        self.prompt = prompt
        self.transcript = Transcript.of(())
        self._family = family
        self._view = prompt.view
        self._opening = opening
        self._seed = seed
        self._settings = settings
        self._exchanges: list[Exchange] = []  # each turn so far, with the observation that followed it
        self._sampler_logprobs: tuple[float, ...] = ()  # only of vLLM's turns, which come before any local ones
        self._last_input = prompt  # the prompt or the observation that precedes the next turn
        self._pending_tools: PendingWork[ToolResults] | None = None
        self._pending_step: PendingWork[Observation | None] | None = None
        self._finish_reason: FinishReason | None = None
        self._has_dropped_observation = False

    @property
    def turn_seed(self) -> int:
        """The seed of the next turn, derived from the episode's seed and the number of turns so far."""
        return turn_seed(self._seed, len(self._exchanges))

    @property
    def turn_cap(self) -> int:
        """The maximum length of the next turn: the episode's remaining tokens, or `max_turn_tokens` if that is less."""
        if not self._settings.max_turn_tokens:
            return self._tokens_left
        return min(self._tokens_left, self._settings.max_turn_tokens)

    def end_turn(self, turn: Trajectory) -> Future[Any]:
        """Parse and record a sampled turn, and start its tool calls or else the environment's `step`.

        Returns a future that is done when `observe` may be called, which is at once if there is nothing to run.
        """
        with blame(self.prompt.origin):
            exchange = decode_turn(self._family, self._view, self._last_input, turn, is_first=not self._exchanges)
        self._exchanges.append(exchange)
        self._sampler_logprobs += turn.sampler_logprobs or ()
        self.transcript = self.transcript.with_turn(turn.ids)

        self._pending_tools = None
        self._pending_step = None
        calls = exchange.reply.calls
        if not calls and self.executor.has_step:
            # `step` gets even the last turn, since that move can decide the reward.
            self._pending_step = self.executor.step(exchange.text)
            return self._pending_step.future
        # As in TRL, tools run only if the model will get another turn in which to use their results.
        if calls and self._limit_reached is None:
            self._pending_tools = self.executor.call(calls)
            return self._pending_tools.future

        already_done: Future[None] = Future()
        already_done.set_result(None)
        return already_done

    def observe(self) -> Prompt | None:
        """Collect the result of the last turn's tools or `step`, and return it encoded as the model's next input.

        Returns None, and records the finish reason, if the episode ends instead. That includes the case in which the
        observation leaves no room for another turn.
        """
        exchange = self._exchanges[-1]
        observation = None
        if self._pending_tools:
            tool_results = self._pending_tools.result()
            observation = tool_results.observation
            exchange = replace(exchange, results=tool_results.succeeded)
            self._exchanges[-1] = exchange
        elif self._pending_step:
            observation = self._pending_step.result()
        self._finish_reason = self._finish_reason_after(exchange, observation)
        if self._finish_reason:
            return None

        exchange = replace(exchange, observation=observation)
        with blame(f"{self.prompt.origin}: the observation after turn {len(self._exchanges)}"):
            encoded = encode_observation(self._family, self._view, exchange, self._tokens_left)
        encoded = replace(encoded, origin=self.prompt.origin)
        # An observation that would exceed `max_new_tokens` is dropped whole, and never truncated.
        self._has_dropped_observation = len(encoded) > self._tokens_left
        if not self._has_dropped_observation:
            self._exchanges[-1] = exchange
            self.transcript = self.transcript.with_observation(encoded)
            self._last_input = encoded
            if self._tokens_left:
                return encoded
        self._finish_reason = FinishReason.LENGTH
        return None

    def trajectory(self, reward: float | None) -> Trajectory:
        """Return the ended episode as a `Trajectory`, with the environment's `reward` in its record."""
        assert self._finish_reason is not None
        logprobs = self._sampler_logprobs or None
        record = EpisodeRecord(self._opening, tuple(self._exchanges), reward, self._has_dropped_observation)
        return Trajectory(self.transcript.ids, self.transcript.loss_mask, self._finish_reason, logprobs, record)

    @property
    def _tokens_left(self) -> int:
        """The part of `rollout.max_new_tokens` that the turns and observations so far have not used."""
        return self._settings.max_new_tokens - len(self.transcript)

    @property
    def _limit_reached(self) -> FinishReason | None:
        """The limit, on tokens or on turns, that forbids another turn, or None if another turn is allowed."""
        if not self._tokens_left:
            return FinishReason.LENGTH
        if len(self._exchanges) == self._settings.max_turns:
            return FinishReason.TURNS
        return None

    def _finish_reason_after(self, exchange: Exchange, observation: Observation | None) -> FinishReason | None:
        """Return why the episode ends after this turn, or None if it goes on with the observation."""
        if exchange.finish_reason is FinishReason.LENGTH and not self._tokens_left:
            return FinishReason.LENGTH
        if observation or exchange.reply.calls:  # it would go on, so only a limit can end it
            return self._limit_reached
        if self.executor.has_step:  # `step` has returned None
            return FinishReason.ENVIRONMENT
        return exchange.finish_reason


def begin_episodes(
    environments: Environments,
    family: Family,
    examples: Sequence[Example],
    seeds: Sequence[Sequence[int]],
    prompt_for: PromptFor,
    settings: RolloutSettings,
) -> list[list[PlayedEpisode]]:
    """Begin one episode per seed of each example: reset all their environments concurrently, and encode their prompts.

    The environments keep the state that these episodes leave them in until the next call, so that reward functions can
    inspect them.

    Args:
        environments: The run's tools and environments.
        family: The family of the model that will play, which parses its turns and encodes its observations.
        examples: The examples to play.
        seeds: For each example, one seed per episode.
        prompt_for: Encodes a prompt from an example's index and from what `reset` returned. Episodes for which both are
            equal share one prompt.
        settings: The limits on an episode's tokens and turns.

    Returns:
        For each example, its episodes in the order of its seeds.
    """
    example_indices = []
    episode_seeds = []
    for index, group_seeds in enumerate(seeds):
        for seed in group_seeds:
            example_indices.append(index)
            episode_seeds.append(seed)
    executors = environments.executors_for([examples[index] for index in example_indices])
    pending_resets = [executor.reset() for executor in executors]

    prompts: dict[tuple[int, Observation | None], Prompt] = {}
    groups: list[list[PlayedEpisode]] = [[] for _ in examples]
    for index, seed, executor, reset in zip(example_indices, episode_seeds, executors, pending_resets, strict=True):
        opening = reset.result()
        if (index, opening) not in prompts:
            prompts[index, opening] = prompt_for(index, opening)
            _validate_prompt(prompts[index, opening], examples[index], opening, family, settings)
        groups[index].append(PlayedEpisode(executor, family, prompts[index, opening], opening, seed, settings))
    return groups


def finish_episodes(groups: Sequence[Sequence[PlayedEpisode]]) -> list[tuple[Trajectory, ...]]:
    """Get the environments' rewards for ended episodes, concurrently, and return the trajectories by group."""
    pending_rewards = {}
    for group in groups:
        for episode in group:
            pending_rewards[episode] = episode.executor.reward()

    trajectory_groups = []
    for group in groups:
        trajectories = [episode.trajectory(pending_rewards[episode].result()) for episode in group]
        trajectory_groups.append(tuple(trajectories))
    return trajectory_groups


def replies_of(episodes: Sequence[PlayedEpisode], trajectories: Sequence[Trajectory]) -> Replies:
    """Collect what a grader needs from one example's episodes: each one's final reply, record and environment."""
    records = [trajectory.episode for trajectory in trajectories if trajectory.episode]
    prompt = episodes[0].prompt
    image_size = prompt.images[0].size if prompt.view and prompt.view.images else None
    return Replies(
        texts=[record.exchanges[-1].text for record in records],
        ids=[trajectory.ids for trajectory in trajectories],
        image_size=image_size,
        episodes=records,
        environments=[episode.executor.environment for episode in episodes],
    )


def _validate_prompt(
    prompt: Prompt, example: Example, opening: Observation | None, family: Family, settings: RolloutSettings
) -> None:
    """Raise a `UserError` if an episode's prompt is empty, or too long for the model's context.

    The rows were validated at start-up, but without the `opening` that the environment's `reset` has added since.
    """
    has_text = any(message.text.strip() for message in example.student.messages)
    if not (opening or example.student.media or has_text):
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
