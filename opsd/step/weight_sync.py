"""Keeps the run's vLLM servers on the student's weights."""

import logging
import shutil
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from opsd.checkpoints import plain_model, published_layers, write_model
from opsd.config import Config, RolloutSettings
from opsd.distributed import World
from opsd.models import PretrainedModel
from opsd.rollout import VllmEngine
from opsd.setup.model_loading import Models
from opsd.vllm import (
    NcclSender,
    Server,
    at_once,
    load_from_disk,
    require_same_nccl,
    require_stop_strings,
    servers_for,
    uses_nccl,
)

log = logging.getLogger(__name__)


def find_servers(config: Config, world: World) -> list[Server]:
    """Connect to the servers of `rollout.url`, before any weights load. The native engine has none."""
    is_used = config.rollout.engine == "vllm"
    if not is_used and (config.rollout.url or config.rollout.importance_cap):
        log.warning("rollout.url and rollout.importance_cap are not used, since rollout.engine is native.")
    servers = servers_for(config.rollout, config.student.model, world.dp_rank) if is_used else []
    if servers:
        with world.sync_errors():
            at_once(Server.require_model, servers)
        world.run_on_main(partial(at_once, partial(_prepare, settings=config.rollout), servers))
    return servers


def _prepare(server: Server, settings: RolloutSettings) -> None:
    """Check that the server can do what the settings ask, and clean up after the job that used it last."""
    require_stop_strings(server, settings.stop)
    if settings.weight_transfer == "nccl":
        require_same_nccl(server)
    server.recover()


class Serving:
    def __init__(
        self, servers: Sequence[Server], models: Models, base: PretrainedModel, config: Config, world: World
    ) -> None:
        self.engine = VllmEngine(servers, models.rollout_engine, models.vocabulary, base.head_width)
        self._model, self._base, self._world = models.exported, base, world
        self._folder = Path(config.output_dir, ".vllm")
        over_nccl = world.run_on_main(partial(uses_nccl, config.rollout.weight_transfer, servers, world.device))
        self._senders = [NcclSender(server, world.device) for server in servers] if over_nccl else []

    def send_weights(self) -> None:
        """Every rank calls it. Under ZeRO-3 they gather one layer at a time."""
        self.engine.version = self._world.run_on_main(self._send)

    def _send(self) -> str:
        servers = self.engine.servers
        version = uuid.uuid4().hex
        at_once(Server.require_model, servers)
        with ExitStack() as pauses:
            for server in servers:
                pauses.enter_context(server.paused())
            if self._senders:
                self._over_nccl()
            else:
                self._through_disk(servers)
            at_once(partial(Server.begin_version, version=version), servers)
        return version

    def _over_nccl(self) -> None:
        layers = partial(published_layers, plain_model(self._model), self._base, self._world.shards.whole)
        for sender in self._senders:  # in turn, since two communicators on one GPU can wait for each other
            sender.send(layers)

    def _through_disk(self, servers: Sequence[Server]) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        write_model(self._model, self._base, self._folder, merge_lora=True, whole=self._world.shards.whole)
        try:
            at_once(partial(load_from_disk, folder=self._folder), servers)
        finally:  # the rest stays, since the server now looks here for its processor too
            for file in self._folder.glob("*.safetensors"):
                file.unlink()
