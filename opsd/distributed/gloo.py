"""The choice of a network interface for gloo, which carries Python objects even where NCCL carries the tensors."""

import socket
import sys
from collections.abc import Mapping

import psutil

from opsd.errors import UserError


def gloo_interface(environment: Mapping[str, str], is_single_node: bool) -> str | None:
    """Return the value for `GLOO_SOCKET_IFNAME`, or None to leave the choice to gloo.

    By itself gloo takes the address of the host name, which on many nodes is loopback or on the wrong network. So the
    user's value comes first, then loopback on a single node, and then the interface that `NCCL_SOCKET_IFNAME` selects.

    Raises:
        UserError: If the user's value names an interface that this machine lacks.
    """
    user_value = environment.get("GLOO_SOCKET_IFNAME")
    if user_value:
        _require_interfaces(user_value.split(","))
        return user_value
    if is_single_node:  # loopback needs no port on the network, and no host name that resolves
        return "lo" if sys.platform == "linux" else None

    nccl_pattern = environment.get("NCCL_SOCKET_IFNAME")
    if not nccl_pattern:
        return None
    for name in _active_ipv4_interfaces():
        if _matches_nccl_pattern(name, nccl_pattern):
            return name
    return None


def _require_interfaces(names: list[str]) -> None:
    """Raise a `UserError` if a name from `GLOO_SOCKET_IFNAME` is not one of this machine's network interfaces."""
    interfaces = psutil.net_if_addrs()
    for name in names:
        if name and name not in interfaces:
            raise UserError(
                f"GLOO_SOCKET_IFNAME names {name}, but {socket.gethostname()} has {', '.join(interfaces)}. "
                "It takes whole names, not prefixes."
            )


def _active_ipv4_interfaces() -> list[str]:
    """Return the names of the network interfaces that are up and have an IPv4 address."""
    active_names = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    names = []
    for name, addresses in psutil.net_if_addrs().items():
        has_ipv4 = any(address.family == socket.AF_INET for address in addresses)
        if name in active_names and has_ipv4:
            names.append(name)
    return names


def _matches_nccl_pattern(name: str, pattern: str) -> bool:
    """Return whether NCCL would use a network interface under this value of `NCCL_SOCKET_IFNAME`.

    The pattern is a comma-separated list of prefixes, or of whole names if it starts with `=`. A leading `^` excludes
    the listed interfaces instead, and loopback too.
    """
    is_exclusion = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    is_exact = pattern.startswith("=")
    entries = tuple(entry for entry in pattern.removeprefix("=").split(",") if entry)
    is_listed = name in entries if is_exact else name.startswith(entries)
    if is_exclusion:
        return not is_listed and name != "lo"
    return is_listed
