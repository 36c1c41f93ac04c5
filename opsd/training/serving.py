"""Keeps the run's vLLM servers on the student's weights."""

import logging
import shutil
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from opsd.checkpoints import plain_model, published_layers, write_model
from opsd.config import Config
from opsd.distributed import World
from opsd.models import PretrainedModel
from opsd.rollout import NcclSender, VllmEngine, load_from_disk
from opsd.training.model_loading import Models
from opsd.vllm import Server, at_once, servers_for

log = logging.getLogger(__name__)


def find_servers(config: Config, world: World) -> list[Server]:
    """None for the native engine."""
    is_used = config.rollout.engine == "vllm"
    if not is_used and (config.rollout.url or config.rollout.importance_cap):
        log.warning("rollout.url and rollout.importance_cap are not used, since rollout.engine is native.")
    servers = servers_for(config.rollout, config.student.model, world.dp_rank) if is_used else []
    if servers:
        with world.sync_errors():
            at_once(Server.require_model, servers)
    return servers


class Serving:
    def __init__(
        self, servers: Sequence[Server], models: Models, base: PretrainedModel, config: Config, world: World
    ) -> None:
        self.engine = VllmEngine(servers, models.rollout_engine, models.vocabulary, base.head_width)
        self._model, self._base, self._world = models.exported, base, world
        self._folder, way = Path(config.output_dir, ".vllm"), config.rollout.weight_transfer
        over_nccl = way == "nccl" or (way == "auto" and world.device.type == "cuda")
        self._senders = [NcclSender(server, world.device) for server in servers] if over_nccl else []

    def send_weights(self) -> None:
        """Every rank calls it. Under ZeRO-3 they gather one layer at a time."""
        self.engine.version = self._world.run_on_main(self._send)

    def _send(self) -> str:
        servers, version = self.engine.servers, uuid.uuid4().hex
        at_once(Server.require_model, servers)
        if self._senders:
            layers = partial(published_layers, plain_model(self._model), self._base, self._world.shards.whole)
            for sender in self._senders:  # in turn, since two communicators on one GPU can wait for each other
                sender.send(layers)
        else:
            self._through_disk(servers)
        at_once(partial(Server.begin_version, version=version), servers)
        return version

    def _through_disk(self, servers: Sequence[Server]) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        write_model(self._model, self._base, self._folder, merge_lora=True, whole=self._world.shards.whole)
        try:
            at_once(partial(load_from_disk, folder=self._folder), servers)
        finally:  # the rest stays, since the server now looks here for its processor too
            for file in self._folder.glob("*.safetensors"):
                file.unlink()
