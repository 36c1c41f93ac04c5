"""Multi-turn episodes on vLLM servers, where each episode advances at its own pace."""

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
    """A request to one vLLM server for several samples of the same inputs, one per seed."""

    server: Server
    inputs: RequestInputs
    seeds: Sequence[int]
    settings: RolloutSettings
    origin: str  # the data row that the prompt came from, for error messages


class ServedEpisodeLoop:
    """An event loop that plays episodes on vLLM servers.

    HTTP requests run on a thread pool. A finished request or tool call puts a handler on a queue, and `finish` runs the
    handlers, so only the calling thread touches an episode. An episode stays on one server, whose prefix cache then has
    its history.
    """

    def __init__(
        self,
        pool: ThreadPool,
        send_request: Callable[[SampleRequest], list[Trajectory]],
        to_inputs: Callable[[Prompt], RequestInputs | None],
        settings: RolloutSettings,
    ) -> None:
        """Set up a loop without any episodes.

        Args:
            pool: The threads on which requests wait for their responses.
            send_request: Sends a request, blocks, and returns its samples.
            to_inputs: Converts an observation to request inputs, or returns None if vLLM cannot reproduce it.
            settings: The sampling settings.
        """
        self._pool = pool
        self._send_request = send_request
        self._to_inputs = to_inputs
        self._settings = settings
        self._handlers: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._episodes: list[Episode] = []
        self._active: set[Episode] = set()
        self._needs_local_engine: set[Episode] = set()

    def begin(self, episode: Episode, server: Server, prompt_inputs: RequestInputs) -> None:
        """Add an episode to the loop, and request its first turn from `server` without waiting for it."""
        self._episodes.append(episode)
        self._active.add(episode)
        self._request_turn(episode, server, prompt_inputs)

    def finish(self) -> list[Episode]:
        """Run the event loop until no episode is active on a server.

        Returns:
            The remainder of each episode that got an observation which vLLM cannot reproduce, for the local engine to
            play. They are in the order in which the episodes began.
        """
        while self._active:
            handler = self._handlers.get()
            handler()
        return [_RestOfEpisode(episode) for episode in self._episodes if episode in self._needs_local_engine]

    def _request_turn(self, episode: Episode, server: Server, history: RequestInputs) -> None:
        """Request an episode's next turn on a pool thread. The response, or the error, is handled by `finish`."""
        settings = self._settings.for_turn(episode.turn_cap)
        request = SampleRequest(server, history, [episode.turn_seed], settings, episode.prompt.origin)

        def on_response(turns: list[Trajectory]) -> None:
            self._handlers.put(partial(self._end_turn, episode, request, turns[0]))

        def on_error(error: BaseException) -> None:
            self._handlers.put(partial(_raise, error))

        self._pool.apply_async(self._send_request, (request,), callback=on_response, error_callback=on_error)

    def _end_turn(self, episode: Episode, request: SampleRequest, turn: Trajectory) -> None:
        """Pass a sampled turn to its episode, which starts its tools, and queue `_observe` for when they return."""
        history = request.inputs + RequestInputs.of_text(turn.ids)
        tool_calls = episode.end_turn(turn)
        observe = partial(self._observe, episode, request.server, history)
        tool_calls.add_done_callback(lambda _: self._handlers.put(observe))

    def _observe(self, episode: Episode, server: Server, history: RequestInputs) -> None:
        """Append an episode's observation to its history, and request the next turn.

        The episode leaves the loop if it has ended, or if vLLM cannot reproduce the observation.
        """
        observation = episode.observe()
        if observation is None:
            self._active.remove(episode)
            return
        observation_inputs = self._to_inputs(observation)
        if observation_inputs is None:
            self._active.remove(episode)
            self._needs_local_engine.add(episode)
            return
        self._request_turn(episode, server, history + observation_inputs)


class _RestOfEpisode:
    """A half-played episode, presented as a new `Episode` so that a second engine can take it over.

    Its prompt is the original prompt followed by all turns and observations so far.
    """

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        history = episode.prompt.followed_by(episode.transcript)
        # The view and the text describe only the original prompt.
        self.prompt = replace(history, view=None, text="")
        self.transcript = Transcript.of(())

    @property
    def turn_seed(self) -> int:
        """The seed of the wrapped episode's next turn."""
        return self._episode.turn_seed

    @property
    def turn_cap(self) -> int:
        """The maximum number of tokens in the wrapped episode's next turn."""
        return self._episode.turn_cap

    def end_turn(self, turn: Trajectory) -> Future[Any]:
        """Add a turn to this transcript, and pass it on to the wrapped episode, which starts its tools."""
        self.transcript = self.transcript.with_turn(turn.ids)
        return self._episode.end_turn(turn)

    def observe(self) -> Prompt | None:
        """Return the wrapped episode's observation and add it to this transcript. None means that it has ended."""
        observation = self._episode.observe()
        if observation is not None:
            self.transcript = self.transcript.with_observation(observation)
        return observation


def _raise(error: BaseException) -> NoReturn:
    """Raise an error. As a queued handler, it moves a pool thread's error to the thread that runs the loop."""
    raise error
