"""One vLLM server's routes, with bounded retries and errors that name it."""

import time
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import httpx2

from opsd.config import LONGEST_PAUSE, RolloutSettings, TeacherSettings
from opsd.errors import UserError, first_line
from opsd.plugins import STUDENT

T = TypeVar("T")
R = TypeVar("R")

_MOST_AT_ONCE = 512
_SECONDS_TO_CONNECT = 10


class TryAgain(Exception):
    """Says what the server did, in words that follow its name."""


class Server:
    def __init__(self, url: str, model: str, settings: RolloutSettings | TeacherSettings, role: str = STUDENT) -> None:
        """`role` is the model that it serves."""
        self.url, self.role, self._model, self._settings = url, role, model, settings
        self._section = "rollout" if role == STUDENT else role
        self.model_id = model  # as the server spells it
        self._client = httpx2.Client(
            base_url=url,
            timeout=httpx2.Timeout(settings.timeout, connect=min(settings.timeout, _SECONDS_TO_CONNECT)),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),  # training outlasts a connection
            trust_env=False,  # a cluster's proxy is for the internet
        )

    def error(self, problem: str) -> UserError:
        return UserError(f"The vLLM server at {self.url} ({self._section}.url) {problem}.")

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
        try:
            response = self._client.request(method, path, json=body)
        except httpx2.ReadTimeout:
            waited = f"{self._settings.timeout:g} s ({self._section}.timeout)"
            raise TryAgain(f"gave no answer to {path} in {waited}") from None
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

        def attempt() -> str:
            served = [str(each["id"]) for each in self.call_once("/v1/models", method="GET").get("data", ())]
            for name in served:
                if Path(name).resolve() == Path(self._model).resolve():  # also for equal names on the hub
                    return name
            raise TryAgain(
                f"serves {', '.join(served) or 'no model'}, but {self.role}.model is {self._model}. If that is a copy "
                f"of the same model, start the server with --served-model-name {self._model}"
            )

        self.model_id = self.with_retries(attempt)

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


def at_once(task: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """In daemon threads, so that neither the first error nor a request to stop waits for the others."""
    with ThreadPool(max(1, min(len(items), _MOST_AT_ONCE))) as pool:
        results = dict(pool.imap_unordered(lambda number: (number, task(items[number])), range(len(items))))
    return [results[number] for number in range(len(items))]
