"""One vLLM server's routes, with bounded retries and errors that name it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import httpx2

from opsd.config import LONGEST_PAUSE, RolloutSettings, TeacherSettings, hide_url_credentials
from opsd.errors import UserError, first_line
from opsd.plugins import STUDENT

T = TypeVar("T")
R = TypeVar("R")

_MOST_AT_ONCE = 512
_SECONDS_TO_CONNECT = 10
_SECONDS_TO_CLEAN_UP = 30  # a server that hangs must not hold up the checkpoint of a run that is failing


class TryAgain(Exception):
    """Says what the server did, in words that follow its name."""


class Server:
    def __init__(self, url: str, model: str, settings: RolloutSettings | TeacherSettings, role: str = STUDENT) -> None:
        """`role` is the model that it serves."""
        self.url, self.role, self._model, self._settings = url, role, model, settings
        self._section = "rollout" if role == STUDENT else role
        self.model_id = model  # as the server spells it
        self.max_length: int | None = None  # its --max-model-len, which `require_model` reads
        self._client = httpx2.Client(
            base_url=url,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),  # training outlasts a connection
            trust_env=False,  # a cluster's proxy is for the internet
        )

    def error(self, problem: str) -> UserError:
        return UserError(f"The vLLM server at {hide_url_credentials(self.url)} ({self._section}.url) {problem}.")

    def with_retries(self, attempt: Callable[[], T]) -> T:
        for number in range(self._settings.retries + 1):
            time.sleep(number and min(LONGEST_PAUSE, 2 ** (number - 1)))
            try:
                return attempt()
            except TryAgain as error:
                problem = str(error)
        raise self.error(f"{problem}. It was tried {self._settings.retries + 1} time(s) ({self._section}.retries)")

    def call(self, path: str, body: Any = None, method: str = "POST") -> Any:
        return self.with_retries(lambda: self.call_once(path, body, method))

    def call_once(self, path: str, body: Any = None, method: str = "POST") -> Any:
        return self._request(path, body, method, self._settings.timeout)

    def _request(self, path: str, body: Any, method: str, seconds: float) -> Any:
        timeout = httpx2.Timeout(seconds, connect=min(seconds, _SECONDS_TO_CONNECT))
        try:
            response = self._client.request(method, path, json=body, timeout=timeout)
        except httpx2.ReadTimeout:
            raise TryAgain(f"gave no answer to {path} in {seconds:g} s ({self._section}.timeout)") from None
        except httpx2.TransportError as error:
            raise TryAgain(f"cannot be reached ({first_line(error)})") from None
        try:
            answer = response.json() if response.content else {}
        except ValueError:
            answer = None
        if response.is_success and isinstance(answer, dict):
            return answer
        told = answer.get("error") if isinstance(answer, dict) else None
        words = told.get("message") if isinstance(told, dict) else " ".join(response.text.split())[:300]
        problem = f"answered {path} with {response.status_code}: {str(words).rstrip('.')}"
        if response.status_code == 404 and not told:
            raise self.error(f"has no route {path}. Start it with scripts/serve_vllm.sh, which turns that on")
        if response.status_code in (400, 401, 403, 422):
            too_many = "greater than max allowed" in problem
            raise self.error(problem + ". Start it with a higher --max-logprobs, or lower loss.top_k" * too_many)
        raise TryAgain(problem)

    def require_model(self) -> None:
        """Ahead of any request, since new weights would replace those of another user's model."""

        def attempt() -> dict[str, Any]:
            cards = self.call_once("/v1/models", method="GET").get("data", ())
            served: dict[str, dict[str, Any]] = {str(card["id"]): card for card in cards}
            for name, card in served.items():
                if Path(name).resolve() == Path(self._model).resolve():  # also for equal names on the hub
                    return card
            raise TryAgain(
                f"serves {', '.join(served) or 'no model'}, but {self.role}.model is {self._model}. If that is a copy "
                f"of the same model, start the server with --served-model-name {self._model}"
            )

        card = self.with_retries(attempt)
        self.model_id = str(card["id"])
        self.max_length = card.get("max_model_len")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the server for a weight update, and resume it even if the update fails.

        vLLM fills its GPU with cache, and lends that memory to an update only while it is paused.
        """
        try:
            self.call("/pause")
            yield
        except BaseException:
            self.recover()
            raise
        self.call("/resume")

    def recover(self) -> None:
        """Undo what a failed update or a killed job may have left behind: an open update, and a pause."""
        self.close_open_update()  # first, since it gives back the cache that requests need
        self._post_ignoring_errors("/resume")

    def close_open_update(self) -> None:
        """End an interrupted NCCL update, which would make the server refuse all later ones.

        A server that has none answers with an error, which is ignored. Its workers are still asked first: vLLM reads
        only the first worker's error, and takes those of the others for their answers to the calls that follow.
        """
        answer = self._post_ignoring_errors("/collective_rpc", {"method": "has_incomplete_weight_update"})
        if set(answer.get("results", ())) != {"False"}:
            self._post_ignoring_errors("/finish_weight_update", {})

    def _post_ignoring_errors(self, path: str, body: Any = None) -> Any:
        with suppress(TryAgain, UserError):
            return self._request(path, body, "POST", min(self._settings.timeout, _SECONDS_TO_CLEAN_UP))
        return {}

    def begin_version(self, version: str) -> None:
        """After new weights. What it has cached was computed with the old ones."""

        def reset_prefixes() -> None:
            if not self.call_once("/reset_prefix_cache?reset_running_requests=true").get("success"):
                raise TryAgain("cannot reset its prefix cache")

        self.with_retries(reset_prefixes)
        self.call("/reset_encoder_cache")
        self.call("/reset_mm_cache")
        self.call("/update_weight_version", {"new_version": version})


def servers_for(
    settings: RolloutSettings | TeacherSettings, model: str, rank: int, role: str = STUDENT
) -> list[Server]:
    """Each rank starts at another, so that few prompts still spread over all."""
    urls = settings.url
    return [Server(urls[(rank + number) % len(urls)], model, settings, role) for number in range(len(urls))]


def request_pool(requests: int) -> ThreadPool:
    """Start threads for that many requests. Leaving the pool, on an error or a stop, does not wait for them."""
    return ThreadPool(max(1, min(requests, _MOST_AT_ONCE)))


def at_once(task: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Run a task for each item at the same time. The first error is raised without waiting for the others."""
    with request_pool(len(items)) as pool:
        results = dict(pool.imap_unordered(lambda number: (number, task(items[number])), range(len(items))))
    return [results[number] for number in range(len(items))]
