"""Plays episodes through vLLM servers, each episode at its own pace."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import Any, NoReturn

from opsd.config import RolloutSettings
from opsd.rollout.episode import Episode
from opsd.types import Prompt, Trajectory, Transcript
from opsd.vllm import RequestInputs, Server


@dataclass(frozen=True)
class SampleRequest:
    """Asks one server for samples that follow the same ids."""

    server: Server
    inputs: RequestInputs
    seeds: Sequence[int]
    settings: RolloutSettings
    origin: str  # the row, for error messages


class ServedPlay:
    """Requests wait on the pool's threads. They and the tools report to a queue, which the calling thread works off.

    An episode stays on one server, whose prefix cache then holds its history.
    """

    def __init__(
        self,
        pool: ThreadPool,
        ask: Callable[[SampleRequest], list[Trajectory]],
        inputs_of: Callable[[Prompt], RequestInputs | None],
        settings: RolloutSettings,
    ) -> None:
        self._pool = pool
        self._ask = ask
        self._inputs_of = inputs_of
        self._settings = settings
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._episodes: list[Episode] = []
        self._playing: set[Episode] = set()
        self._left_over: set[Episode] = set()

    def begin(self, episode: Episode, server: Server, prompt_inputs: RequestInputs) -> None:
        self._episodes.append(episode)
        self._playing.add(episode)
        self._request_turn(episode, server, prompt_inputs)

    def finish(self) -> list[Episode]:
        """Play the episodes to their ends. Return the rest of each one that a request could no longer express."""
        while self._playing:
            handle_event = self._events.get()
            handle_event()
        return [_RestOfEpisode(episode) for episode in self._episodes if episode in self._left_over]

    def _request_turn(self, episode: Episode, server: Server, history: RequestInputs) -> None:
        settings = self._settings.for_turn(episode.turn_cap)
        request = SampleRequest(server, history, [episode.turn_seed], settings, episode.prompt.origin)
        self._pool.apply_async(
            self._ask,
            (request,),
            callback=lambda turns: self._events.put(partial(self._end_turn, episode, request, turns[0])),
            error_callback=lambda error: self._events.put(partial(_raise, error)),
        )

    def _end_turn(self, episode: Episode, request: SampleRequest, turn: Trajectory) -> None:
        history = request.inputs + RequestInputs.of_text(turn.ids)
        answer = episode.end_turn(turn)
        answer.add_done_callback(lambda _: self._events.put(partial(self._observe, episode, request.server, history)))

    def _observe(self, episode: Episode, server: Server, history: RequestInputs) -> None:
        observation = episode.observe()
        if observation is None:
            self._playing.remove(episode)
        elif inputs := self._inputs_of(observation):
            self._request_turn(episode, server, history + inputs)
        else:
            self._playing.remove(episode)
            self._left_over.add(episode)


class _RestOfEpisode:
    """An `Episode` whose prompt is all that has happened in another, so that a second engine can take that one over."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        # The first prompt's view and text do not describe the history.
        self.prompt = replace(episode.prompt.followed_by(episode.transcript), view=None, text="")
        self.transcript = Transcript.of(())

    @property
    def turn_seed(self) -> int:
        return self._episode.turn_seed

    @property
    def turn_cap(self) -> int:
        return self._episode.turn_cap

    def end_turn(self, turn: Trajectory) -> Future[Any]:
        self.transcript = self.transcript.with_turn(turn.ids)
        return self._episode.end_turn(turn)

    def observe(self) -> Prompt | None:
        observation = self._episode.observe()
        if observation is not None:
            self.transcript = self.transcript.with_observation(observation)
        return observation


def _raise(error: BaseException) -> NoReturn:
    raise error
