"""Two ways for new weights to reach a server: a folder that it reads, or a broadcast to its workers."""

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
from opsd.vllm.server import Server, TryAgain, at_once
from opsd.vllm.server_info import served_nccl_version

log = logging.getLogger(__name__)

Layers = Callable[[], Iterable[Mapping[str, Tensor]]]  # gives the weights anew for each attempt


def uses_nccl(weight_transfer: str, servers: Sequence[Server], device: torch.device) -> bool:
    """Return whether weights go over NCCL. Under `auto` that takes a GPU, and one version of NCCL everywhere."""
    if weight_transfer != "auto":
        return weight_transfer == "nccl"
    if device.type != "cuda":
        return False
    obstacle = _obstacle_to_nccl(servers)
    if obstacle:
        log.warning(f"Weights go to vLLM through output_dir, which is slower than NCCL, since {obstacle}.")
    return obstacle is None


def _obstacle_to_nccl(servers: Sequence[Server]) -> str | None:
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
    """Refuse a server that shows another version of NCCL. NCCL refuses it too, but does not say why."""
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
    server.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder.resolve())}})


class NcclSender:
    """Its communicator lasts for the run, unless a transfer fails. The next attempt then makes a new one."""

    def __init__(self, server: Server, device: torch.device) -> None:
        self._server, self._device = server, device
        self._communicator: Communicator | None = None

    def send(self, layers: Layers) -> None:
        self._server.with_retries(partial(self._attempt, layers))

    def _attempt(self, layers: Layers) -> None:
        try:
            communicator = self._communicator or self._connect()
            self._server.call_once("/start_weight_update")
            for weights in layers():
                self._send(communicator, weights)
            self._server.call_once("/finish_weight_update", {})
        except BaseException as error:
            if self._communicator:  # or a broadcast would keep the GPU waiting, and nothing could be saved
                self._communicator.abort()
            self._communicator = None
            if isinstance(error, NcclError | TryAgain):
                raise TryAgain(f"took no weights over NCCL (rollout.weight_transfer): {error}") from None
            raise

    def _connect(self) -> Communicator:
        self._server.close_open_update()
        size = 1 + self._server.call_once("/get_world_size", method="GET")["world_size"]
        self._communicator = Communicator(self._device)
        info = {"nccl_unique_id_b64": base64.b64encode(self._communicator.unique_id).decode(), "packed": False}
        info |= {"rank_offset": 1, "world_size": size}
        self._beside("/init_weight_transfer_engine", {"init_info": info}, partial(self._communicator.join, size))
        return self._communicator

    def _send(self, communicator: Communicator, weights: Mapping[str, Tensor]) -> None:
        def broadcast() -> None:
            for weight in weights.values():
                communicator.broadcast(weight)

        info = {
            "names": list(weights),
            "dtype_names": [str(weight.dtype).removeprefix("torch.") for weight in weights.values()],
            "shapes": [list(weight.shape) for weight in weights.values()],
        }
        self._beside("/update_weights", {"update_info": info}, broadcast)

    def _beside(self, path: str, body: object, own_part: Callable[[], None]) -> None:
        """The server answers only once its workers have met this process in NCCL."""
        tasks: list[Callable[[], object]] = [partial(self._server.call_once, path, body), own_part]
        at_once(lambda task: task(), tasks)
