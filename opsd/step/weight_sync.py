"""The synchronization of the vLLM servers' weights with the student's."""

import shutil
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from opsd.checkpoints import merged_weights_by_layer, unwrap_peft, write_model
from opsd.config import Config
from opsd.distributed import World
from opsd.models import PretrainedModel
from opsd.rollout import VllmEngine
from opsd.step.loaded_models import Models
from opsd.vllm import (
    NcclSender,
    Server,
    load_from_disk,
    map_concurrently,
    uses_nccl,
)


class WeightSync:
    """A sender of the student's weights to the vLLM servers, over NCCL or through files.

    Attributes:
        engine: The rollout engine that samples from those servers.
    """

    def __init__(
        self, servers: Sequence[Server], models: Models, base: PretrainedModel, config: Config, world: World
    ) -> None:
        """Choose between NCCL and files. Every rank must call this. `base` is the student's pretrained model."""
        self.engine = VllmEngine(servers, models.rollout_engine, models.vocabulary, base.head_width)
        self._model = models.exported
        self._base = base
        self._world = world
        self._folder = Path(config.output_dir, ".vllm")
        is_over_nccl = world.run_on_main(partial(uses_nccl, config.rollout.weight_transfer, servers, world.device))
        self._senders = [NcclSender(server, world.device) for server in servers] if is_over_nccl else []

    def send_weights(self) -> None:
        """Give the servers the student's current weights.

        The main rank sends them, but every rank must call this, because under ZeRO-3 each layer has to be gathered.
        """
        self.engine.version = self._world.run_on_main(self._update_servers)

    def _update_servers(self) -> str:
        """Pause the servers, replace their weights, and return the new version label that they report from then on."""
        servers = self.engine.servers
        version = uuid.uuid4().hex
        map_concurrently(Server.require_model, servers)
        with ExitStack() as pauses:
            for server in servers:
                pauses.enter_context(server.paused())
            if self._senders:
                self._send_over_nccl()
            else:
                self._send_through_disk(servers)
            map_concurrently(partial(Server.begin_version, version=version), servers)
        return version

    def _send_over_nccl(self) -> None:
        """Send the student's weights to each server over NCCL, a layer at a time."""
        iterate_layers = partial(
            merged_weights_by_layer, unwrap_peft(self._model), self._base, self._world.shards.whole
        )
        for sender in self._senders:  # one after another, since two communicators on one GPU can deadlock
            sender.send(iterate_layers)

    def _send_through_disk(self, servers: Sequence[Server]) -> None:
        """Save the student to a folder, have the servers load it, and delete the weight files again."""
        shutil.rmtree(self._folder, ignore_errors=True)
        write_model(self._model, self._base, self._folder, merge_lora=True, whole=self._world.shards.whole)
        try:
            map_concurrently(partial(load_from_disk, folder=self._folder), servers)
        finally:
            # The other files stay, because from here on the servers load their processor from this folder too.
            for file in self._folder.glob("*.safetensors"):
                file.unlink()
