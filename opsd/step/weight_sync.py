"""Keeps the run's vLLM servers on the student's weights."""

import shutil
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from opsd.checkpoints import plain_model, published_layers, write_model
from opsd.config import Config
from opsd.distributed import World
from opsd.models import PretrainedModel
from opsd.rollout import VllmEngine
from opsd.step.loaded_models import Models
from opsd.vllm import (
    NcclSender,
    Server,
    at_once,
    load_from_disk,
    uses_nccl,
)


class WeightSync:
    """Sends the student's weights to the servers before each rollout. Its `engine` samples from them."""

    def __init__(
        self, servers: Sequence[Server], models: Models, base: PretrainedModel, config: Config, world: World
    ) -> None:
        self.engine = VllmEngine(servers, models.rollout_engine, models.vocabulary, base.head_width)
        self._model = models.exported
        self._base = base
        self._world = world
        self._folder = Path(config.output_dir, ".vllm")
        over_nccl = world.run_on_main(partial(uses_nccl, config.rollout.weight_transfer, servers, world.device))
        self._senders = [NcclSender(server, world.device) for server in servers] if over_nccl else []

    def send_weights(self) -> None:
        """Bring the servers up to date. Every rank calls this, since under ZeRO-3 they gather a layer at a time."""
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
