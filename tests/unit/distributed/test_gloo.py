"""Which network interface gloo takes."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from opsd.distributed.gloo import gloo_interface


@pytest.mark.parametrize(
    ("nccl", "gloo", "one_node", "expected"),
    [
        ("ib", None, False, "ib10"),
        ("=ib1", None, False, "ib1"),
        ("bond,eth", None, False, "eth0"),
        ("^docker", None, False, "eth0"),
        ("^=docker0,eth0,ib10", None, False, "ib1"),
        ("bond", None, False, None),
        (None, None, False, None),
        ("ib", "eth0,ib1", False, "eth0,ib1"),
        ("ib", None, True, "lo"),
    ],
)
def test_between_nodes_gloo_follows_nccl_unless_it_is_told_otherwise(monkeypatch, nccl, gloo, one_node, expected):
    names = ["lo", "docker0", "eth0", "ib0", "ib2", "ib10", "ib1"]  # ib0 is down, and ib2 has no address
    addresses = {name: [SimpleNamespace(family=psutil.AF_LINK if name == "ib2" else socket.AF_INET)] for name in names}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {name: SimpleNamespace(isup=name != "ib0") for name in names})
    assert gloo_interface({"NCCL_SOCKET_IFNAME": nccl, "GLOO_SOCKET_IFNAME": gloo}, one_node) == expected
