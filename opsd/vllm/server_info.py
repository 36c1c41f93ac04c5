"""Queries about a vLLM server's installation: its version of NCCL, and its limit on stop strings."""

import re
from collections.abc import Sequence
from typing import Any

from opsd.errors import UserError
from opsd.vllm.server import RetryableError, Server

_DEFAULT_MAX_STOP_STRINGS = 4  # vLLM's limit, unless VLLM_MAX_STOP_STRINGS raises it
_NCCL_PACKAGE = re.compile(r"^nvidia[-_]nccl[-_]cu\d+==(\d+\.\d+\.\d+)", re.MULTILINE)


def served_nccl_version(server: Server) -> str | None:
    """Return the version of NCCL that the server loads, such as `2.30.7`, or None if its packages do not show it."""
    info = _server_info(server)
    if info.get("vllm_env", {}).get("VLLM_NCCL_SO_PATH"):  # vLLM loads that file in place of the package's
        return None
    pip_packages = info.get("system_env", {}).get("pip_packages") or ""
    versions: set[str] = set(_NCCL_PACKAGE.findall(pip_packages))
    if len(versions) != 1:
        return None
    return versions.pop()


def require_stop_strings(server: Server, stop: Sequence[str]) -> None:
    """Raise a `UserError` if there are more stop strings than the server accepts, since every request would fail."""
    count = len(set(stop))
    if count <= _DEFAULT_MAX_STOP_STRINGS:
        return
    vllm_env = _server_info(server).get("vllm_env", {})
    limit = vllm_env.get("VLLM_MAX_STOP_STRINGS", _DEFAULT_MAX_STOP_STRINGS)
    if count > limit:
        raise server.error(
            f"takes {limit} stop strings, and rollout.stop has {count}. Start it with VLLM_MAX_STOP_STRINGS={count}, "
            "or set rollout.engine to native"
        )


def _server_info(server: Server) -> dict[str, Any]:
    """Return the server's `/server_info`, or an empty dict if that route fails, as it does without pip or uv."""
    try:
        info: dict[str, Any] = server.call_once("/server_info", method="GET")
    except (RetryableError, UserError):
        return {}
    return info
