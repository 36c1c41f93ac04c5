"""Which network interface gloo takes."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from opsd.distributed.gloo import gloo_interface
from tests.support.ranks import train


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


def as_a_node_of_its_own():
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    join = dist.init_process_group

    def saying(*arguments, **named):
        assert os.environ.get("GLOO_SOCKET_IFNAME") == "lo"
        print("gloo takes lo", flush=True)
        join(*arguments, **named)

    dist.init_process_group = saying


def test_two_nodes_meet_on_nccls_interface(tmp_path, base):
    environment = {"GLOO_SOCKET_IFNAME": None, "NCCL_SOCKET_IFNAME": "=lo"}
    result = train(tmp_path, base, 2, environment, as_a_node_of_its_own).succeeded()
    assert result.output.count("gloo takes lo") == 2


def test_an_interface_that_the_node_lacks_is_refused(tmp_path, base):
    train(tmp_path, base, environment={"GLOO_SOCKET_IFNAME": "nowhere0"}).refused("GLOO_SOCKET_IFNAME names nowhere0")
