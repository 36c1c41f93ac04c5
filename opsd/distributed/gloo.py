"""Chooses the network interface of gloo, which carries plans and metrics even where NCCL carries the gradients."""

import socket
import sys
from collections.abc import Mapping

import psutil

from opsd.errors import UserError


def gloo_interface(environment: Mapping[str, str], one_node: bool) -> str | None:
    """With None, gloo takes the host name's address. On many nodes that is loopback, or on the wrong network."""
    if stated := environment.get("GLOO_SOCKET_IFNAME"):
        known = psutil.net_if_addrs()
        if unknown := [name for name in stated.split(",") if name and name not in known]:
            raise UserError(
                f"GLOO_SOCKET_IFNAME names {unknown[0]}, but {socket.gethostname()} has {', '.join(known)}. "
                "It takes whole names, not prefixes."
            )
        return stated
    if one_node:  # it needs no port on the network, nor a host name that resolves
        return "lo" if sys.platform == "linux" else None
    pattern = environment.get("NCCL_SOCKET_IFNAME")
    return next((name for name in _usable() if _nccl_takes(name, pattern)), None) if pattern else None


def _usable() -> list[str]:
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if name in running and any(address.family == socket.AF_INET for address in addresses)
    ]


def _nccl_takes(name: str, pattern: str) -> bool:
    """NCCL's pattern is a list of prefixes, or of whole names after `=`. A leading `^` excludes them."""
    excludes, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    entries = tuple(filter(None, pattern.removeprefix("=").split(",")))
    listed = name in entries if pattern.startswith("=") else name.startswith(entries)
    return (not listed and name != "lo") if excludes else listed
