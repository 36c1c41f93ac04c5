"""Connection to the vLLM servers that sample for a run, and checks that they support its settings."""

import logging
from functools import partial

from opsd.config import Config, RolloutSettings
from opsd.distributed import World
from opsd.holders import trace_lineage
from opsd.plugins import STUDENT
from opsd.vllm import Server, map_concurrently, require_same_nccl, require_stop_strings, servers_for

log = logging.getLogger(__name__)


def find_servers(config: Config, world: World) -> list[Server]:
    """Connect to the vLLM servers of `rollout.url` and validate them, before any weights load.

    Every rank must call it. Under the native engine the list is empty.
    """
    if config.rollout.engine != "vllm":
        if config.rollout.url or config.rollout.importance_cap:
            log.warning("rollout.url and rollout.importance_cap are not used, since rollout.engine is native.")
        return []
    with world.sync_errors():
        servers = servers_for(config.rollout, served_model(config), world.dp_rank)
        map_concurrently(Server.require_model, servers)
    prepare = partial(_prepare_server, settings=config.rollout)
    world.run_on_main(lambda: map_concurrently(prepare, servers))
    return servers


def served_model(config: Config) -> str:
    """Return the name of the student's base model, which a rollout server is started with.

    The server is later sent the student's weights, with any adapter merged in.
    """
    student = config.student
    return trace_lineage(STUDENT, student.model, student.revision, student.processor).base.name


def _prepare_server(server: Server, settings: RolloutSettings) -> None:
    """Check that the server can do what the settings ask, and clean up after the job that used it last."""
    require_stop_strings(server, settings.stop)
    if settings.weight_transfer == "nccl":
        require_same_nccl(server)
    server.recover()
