"""The HTTP client of one vLLM server, with a bounded number of retries and with errors that name the server."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import httpx2

from opsd.config import MAX_RETRY_PAUSE, RolloutSettings, TeacherSettings, hide_url_credentials
from opsd.errors import UserError, first_line
from opsd.plugins import STUDENT

T = TypeVar("T")
R = TypeVar("R")

_MAX_CONCURRENT_REQUESTS = 512
_CONNECT_TIMEOUT_SECONDS = 10
_CLEANUP_TIMEOUT_SECONDS = 30  # a server that hangs must not delay the checkpoint of a run that is failing


class RetryableError(Exception):
    """A failure of a request that a retry may fix. Its message completes the sentence "The vLLM server at URL ..."."""


class Server:
    """The client of one vLLM server, which runs the student or a teacher.

    Attributes:
        url: The server's base URL.
        role: The model that it runs: `student`, `teacher` or `teachers.NAME`.
        model_id: The model's name as the server spells it, once `require_model` has run.
        max_length: The server's `--max-model-len`, once `require_model` has run.
    """

    def __init__(self, url: str, model: str, settings: RolloutSettings | TeacherSettings, role: str = STUDENT) -> None:
        """Create a client for a server that should run `model`, with the `timeout` and `retries` of `settings`."""
        self.url = url
        self.role = role
        self._model = model
        self._settings = settings
        self._section = "rollout" if role == STUDENT else role  # of the settings, for error messages
        self.model_id = model
        self.max_length: int | None = None
        self._client = httpx2.Client(
            base_url=url,
            # Connections are not kept alive, since they would go stale while the model trains.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a cluster's HTTP proxy is meant for the internet, and not for this server
        )

    def error(self, problem: str) -> UserError:
        """Build a `UserError` that names this server and its setting. `problem` is the rest of the sentence."""
        return UserError(f"The vLLM server at {hide_url_credentials(self.url)} ({self._section}.url) {problem}.")

    def with_retries(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` and return its result, retrying with exponential backoff while it raises `RetryableError`.

        When the retries are used up, the last problem is raised as a `UserError`.
        """
        num_attempts = self._settings.retries + 1
        for num_failures in range(num_attempts):
            backoff_seconds = min(MAX_RETRY_PAUSE, 2 ** (num_failures - 1)) if num_failures else 0
            time.sleep(backoff_seconds)
            try:
                return attempt()
            except RetryableError as error:
                problem = str(error)
        raise self.error(f"{problem}. It was tried {num_attempts} time(s) ({self._section}.retries)")

    def call(self, path: str, body: Any = None, method: str = "POST") -> Any:
        """Send a request with a JSON body, retrying if it fails, and return the JSON response."""
        return self.with_retries(lambda: self.call_once(path, body, method))

    def call_once(self, path: str, body: Any = None, method: str = "POST") -> Any:
        """Send a request once, and return the JSON response. Raise `RetryableError` if a retry might help."""
        return self._request(path, body, method, self._settings.timeout)

    def _request(self, path: str, body: Any, method: str, seconds: float) -> Any:
        """Send one HTTP request with a timeout of `seconds`, and return its JSON object, which is empty for no body.

        Raises:
            RetryableError: If the server is unreachable, too slow, or fails in a way that may pass.
            UserError: If it rejects the request, or lacks the route.
        """
        timeout = httpx2.Timeout(seconds, connect=min(seconds, _CONNECT_TIMEOUT_SECONDS))
        try:
            response = self._client.request(method, path, json=body, timeout=timeout)
        except httpx2.ReadTimeout:
            raise RetryableError(f"gave no answer to {path} in {seconds:g} s ({self._section}.timeout)") from None
        except httpx2.TransportError as error:
            raise RetryableError(f"cannot be reached ({first_line(error)})") from None
        try:
            payload = response.json() if response.content else {}
        except ValueError:
            payload = None
        if not response.is_success or not isinstance(payload, dict):
            self._raise_for_response(path, response, payload)
        return payload

    def _raise_for_response(self, path: str, response: httpx2.Response, payload: Any) -> NoReturn:
        """Raise for a failed response: a `UserError` if a retry cannot help, and otherwise `RetryableError`.

        `payload` is the response's parsed JSON, or None if it is not JSON.
        """
        vllm_error = payload.get("error") if isinstance(payload, dict) else None
        if isinstance(vllm_error, dict):
            message = str(vllm_error.get("message")).rstrip(".")
        else:
            body_on_one_line = " ".join(response.text.split())
            message = body_on_one_line[:300].rstrip(".")
        problem = f"answered {path} with {response.status_code}: {message}"

        if response.status_code == 404 and not vllm_error:
            raise self.error(f"has no route {path}. Start it with scripts/serve_vllm.sh, which turns that on")
        if response.status_code in (400, 401, 403, 422):
            if "greater than max allowed" in problem:
                problem += ". Start it with a higher --max-logprobs, or lower loss.top_k"
            raise self.error(problem)
        raise RetryableError(problem)

    def require_model(self) -> None:
        """Raise a `UserError` unless the server runs the expected model, and record its `model_id` and `max_length`.

        Call this before any other request, since new weights would otherwise replace those of someone else's model.
        """

        def find_model_card() -> dict[str, Any]:
            cards = self.call_once("/v1/models", method="GET").get("data", ())
            cards_by_name: dict[str, dict[str, Any]] = {str(card["id"]): card for card in cards}
            for name, card in cards_by_name.items():
                if Path(name).resolve() == Path(self._model).resolve():  # equal hub names also resolve alike
                    return card
            served_names = ", ".join(cards_by_name) or "no model"
            raise RetryableError(
                f"serves {served_names}, but {self.role}.model is {self._model}. If that is a copy "
                f"of the same model, start the server with --served-model-name {self._model}"
            )

        card = self.with_retries(find_model_card)
        self.model_id = str(card["id"])
        self.max_length = card.get("max_model_len")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the server for a weight update, and resume it afterwards, even if the update fails.

        vLLM fills its GPU with KV cache, and makes that memory available to an update only while it is paused.
        """
        try:
            self.call("/pause")
            yield
        except BaseException:
            self.recover()
            raise
        self.call("/resume")

    def recover(self) -> None:
        """Undo what a failed weight update or a killed job may have left on the server: an open update, and a pause."""
        self.close_open_update()  # first, since it frees the memory that requests need for the KV cache
        self._post_ignoring_errors("/resume")

    def close_open_update(self) -> None:
        """End an interrupted NCCL weight update, which would make the server reject all later ones.

        A server without an open update answers the call that ends one with an error. vLLM then consumes only its first
        worker's error, and mistakes those of the other workers for their answers to later calls. So the workers are
        asked first, and the call is skipped if they all report that none is open.
        """
        response = self._post_ignoring_errors("/collective_rpc", {"method": "has_incomplete_weight_update"})
        if set(response.get("results", ())) != {"False"}:
            self._post_ignoring_errors("/finish_weight_update", {})

    def _post_ignoring_errors(self, path: str, body: Any = None) -> Any:
        """Send one clean-up request with a short timeout, and return its response, or an empty dict if it fails."""
        with suppress(RetryableError, UserError):
            return self._request(path, body, "POST", min(self._settings.timeout, _CLEANUP_TIMEOUT_SECONDS))
        return {}

    def begin_version(self, version: str) -> None:
        """Clear the server's caches after a weight update, and label its new weights as `version`.

        The caches were computed with the old weights. The server reports the label with every sample.
        """

        def reset_prefix_cache() -> None:
            response = self.call_once("/reset_prefix_cache?reset_running_requests=true")
            if not response.get("success"):
                raise RetryableError("cannot reset its prefix cache")

        self.with_retries(reset_prefix_cache)
        self.call("/reset_encoder_cache")
        self.call("/reset_mm_cache")
        self.call("/update_weight_version", {"new_version": version})


def servers_for(
    settings: RolloutSettings | TeacherSettings, model: str, rank: int, role: str = STUDENT
) -> list[Server]:
    """Return a client for each URL in `settings.url`, in an order that is rotated by `rank`.

    Each rank thus starts at another server, so that the load is spread even when ranks have few prompts.
    """
    urls = settings.url
    rotated_urls = [urls[(rank + offset) % len(urls)] for offset in range(len(urls))]
    return [Server(url, model, settings, role) for url in rotated_urls]


def request_pool(num_requests: int) -> ThreadPool:
    """Start a pool with one thread per concurrent request, up to a limit.

    Leaving its `with` block, after an error or a request to stop, does not wait for the requests that still run.
    """
    return ThreadPool(max(1, min(num_requests, _MAX_CONCURRENT_REQUESTS)))


def map_concurrently(task: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Call `task` on all items concurrently, in threads, and return the results in the order of the items.

    The first error is raised at once, without waiting for the other calls.
    """

    def run_indexed(index: int) -> tuple[int, R]:
        return index, task(items[index])

    with request_pool(len(items)) as pool:
        results_by_index = dict(pool.imap_unordered(run_indexed, range(len(items))))
    return [results_by_index[index] for index in range(len(items))]
