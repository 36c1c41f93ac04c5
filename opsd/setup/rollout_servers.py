"""Connects to the vLLM servers that sample for a run, and checks that they can do what its settings ask."""

import logging
from functools import partial

from opsd.config import Config, RolloutSettings
from opsd.distributed import World
from opsd.holders import trace_lineage
from opsd.plugins import STUDENT
from opsd.vllm import Server, at_once, require_same_nccl, require_stop_strings, servers_for

log = logging.getLogger(__name__)


def find_servers(config: Config, world: World) -> list[Server]:
    """Connect to the servers of `rollout.url`, before any weights load. The native engine has none."""
    is_used = config.rollout.engine == "vllm"
    if not is_used and (config.rollout.url or config.rollout.importance_cap):
        log.warning("rollout.url and rollout.importance_cap are not used, since rollout.engine is native.")
    if not is_used:
        return []
    with world.sync_errors():
        servers = servers_for(config.rollout, served_model(config), world.dp_rank)
        at_once(Server.require_model, servers)
    world.run_on_main(partial(at_once, partial(_prepare, settings=config.rollout), servers))
    return servers


def served_model(config: Config) -> str:
    """Name the whole model that a server starts from. It is later sent the weights with any adapter merged in."""
    student = config.student
    return trace_lineage(STUDENT, student.model, student.revision, student.processor).base.name


def _prepare(server: Server, settings: RolloutSettings) -> None:
    """Check that the server can do what the settings ask, and clean up after the job that used it last."""
    require_stop_strings(server, settings.stop)
    if settings.weight_transfer == "nccl":
        require_same_nccl(server)
    server.recover()
