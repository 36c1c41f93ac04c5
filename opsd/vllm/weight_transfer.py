"""The two ways to send new weights to a vLLM server: a folder that it reads, or an NCCL broadcast to its workers."""

import base64
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from opsd.config import hide_url_credentials
from opsd.errors import UserError
from opsd.vllm.nccl import Communicator, NcclError, nccl_version
from opsd.vllm.server import RetryableError, Server, map_concurrently
from opsd.vllm.server_info import served_nccl_version

log = logging.getLogger(__name__)

# Yields a model's weights by name, one layer at a time. It is called again for each attempt at a transfer.
LayerSource = Callable[[], Iterable[Mapping[str, Tensor]]]


def uses_nccl(weight_transfer: str, servers: Sequence[Server], device: torch.device) -> bool:
    """Return whether weights are sent to the servers over NCCL, rather than through a folder.

    `weight_transfer` is the setting. Under `auto`, NCCL needs a GPU and the same version of NCCL on every server. If
    there is a GPU and NCCL is ruled out, this warns with the reason.
    """
    if weight_transfer != "auto":
        return weight_transfer == "nccl"
    if device.type != "cuda":
        return False
    reason = _why_no_nccl(servers)
    if reason:
        log.warning(f"Weights go to vLLM through output_dir, which is slower than NCCL, since {reason}.")
    return reason is None


def _why_no_nccl(servers: Sequence[Server]) -> str | None:
    """Return why NCCL cannot be used with these servers, or None if all of them have this process's NCCL version."""
    try:
        local_version = nccl_version()
    except NcclError as error:
        return f"NCCL cannot be loaded ({error})"
    for server in servers:
        served_version = served_nccl_version(server)
        url = hide_url_credentials(server.url)
        if served_version is None:
            return f"the server at {url} does not show that it has this job's NCCL {local_version}"
        if served_version != local_version:
            return f"the server at {url} has NCCL {served_version}, and this job has {local_version}"
    return None


def require_same_nccl(server: Server) -> None:
    """Raise a `UserError` if NCCL cannot be loaded here, or if the server reports another version of it.

    NCCL would reject the connection too, but without an explanation. A server whose version is unknown passes.
    """
    try:
        local_version = nccl_version()
    except NcclError as error:
        raise UserError(f"rollout.weight_transfer is nccl, but NCCL cannot be loaded: {error}") from None
    served_version = served_nccl_version(server)
    if served_version not in (None, local_version):
        raise server.error(
            f"has NCCL {served_version}, and this job has {local_version}. NCCL cannot join two versions, so install "
            "the same torch for both, or set rollout.weight_transfer to disk"
        )


def load_from_disk(server: Server, folder: Path) -> None:
    """Make the server's workers reload their weights from a model folder, which they must see at the same path."""
    server.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder.resolve())}})


class NcclSender:
    """The sender of weights to one vLLM server over NCCL.

    It connects at the first transfer, and keeps the communicator for the run. After a failure it connects again.
    """

    def __init__(self, server: Server, device: torch.device) -> None:
        self._server = server
        self._device = device
        self._communicator: Communicator | None = None

    def send(self, layers: LayerSource) -> None:
        """Replace the server's weights with those that `layers()` yields, retrying the whole transfer if it fails."""
        self._server.with_retries(partial(self._send_once, layers))

    def _send_once(self, layers: LayerSource) -> None:
        """Make one attempt at a weight update. On a failure, drop the communicator so that a retry connects anew."""
        try:
            communicator = self._communicator or self._connect()
            self._server.call_once("/start_weight_update")
            for weights in layers():
                self._send_layer(communicator, weights)
            self._server.call_once("/finish_weight_update", {})
        except BaseException as error:
            # Without the abort, an unfinished broadcast would block the GPU, and no checkpoint could be saved.
            if self._communicator:
                self._communicator.abort()
            self._communicator = None
            if isinstance(error, NcclError | RetryableError):
                raise RetryableError(f"took no weights over NCCL (rollout.weight_transfer): {error}") from None
            raise

    def _connect(self) -> Communicator:
        """Create an NCCL communicator in which this process is rank 0, and the server's workers are the other ranks."""
        self._server.close_open_update()
        num_workers = self._server.call_once("/get_world_size", method="GET")["world_size"]
        world_size = 1 + num_workers
        self._communicator = Communicator(self._device)
        init_info = {
            "nccl_unique_id_b64": base64.b64encode(self._communicator.unique_id).decode(),
            "packed": False,
            "rank_offset": 1,
            "world_size": world_size,
        }
        join = partial(self._communicator.join, world_size)
        self._request_with_collective("/init_weight_transfer_engine", {"init_info": init_info}, join)
        return self._communicator

    def _send_layer(self, communicator: Communicator, weights: Mapping[str, Tensor]) -> None:
        """Announce the names, dtypes and shapes of some weights to the server, and broadcast them in that order."""

        def broadcast() -> None:
            for weight in weights.values():
                communicator.broadcast(weight)

        update_info = {
            "names": list(weights),
            "dtype_names": [str(weight.dtype).removeprefix("torch.") for weight in weights.values()],
            "shapes": [list(weight.shape) for weight in weights.values()],
        }
        self._request_with_collective("/update_weights", {"update_info": update_info}, broadcast)

    def _request_with_collective(self, path: str, body: object, collective: Callable[[], None]) -> None:
        """Send an HTTP request and run this process's side of an NCCL operation at the same time.

        In sequence they would deadlock, since the server responds only after its workers have completed the operation.
        """
        tasks: list[Callable[[], object]] = [partial(self._server.call_once, path, body), collective]
        map_concurrently(lambda task: task(), tasks)
