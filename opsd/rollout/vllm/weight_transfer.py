"""Two ways for new weights to reach a server: a folder that it reads, or a broadcast to its workers."""

import base64
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from opsd.rollout.vllm.nccl import Communicator, NcclError
from opsd.vllm import Server, TryAgain, at_once

Layers = Callable[[], Iterable[Mapping[str, Tensor]]]  # gives the weights anew for each attempt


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
