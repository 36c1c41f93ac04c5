import pytest
import torch

from opsd.distributed.world import Topology, World
from opsd.errors import UserError
from opsd.setup import place_teachers
from opsd.teacher.placement import choose_teacher_placements, place_teacher
from tests.support.parts import make_config


def topology(gpus, ranks):
    return Topology(gpus, tuple(torch.device(f"cuda:{rank}" if gpus else "cpu") for rank in range(ranks)))


@pytest.mark.parametrize(
    ("setting", "gpus", "stage", "expected"),
    [
        ("colocate", 4, 0, [0, 1]),
        ("complement", 4, 2, [2, 3]),
        ("complement", 4, 2, [3, 3, 3]),
        ("complement", 6, 2, [4, 5, 4, 5]),
        ("complement", 3, 2, [1, 2, 0]),
        ("complement", 1, 2, [0]),
        ("complement", 0, 2, ["cpu", "cpu"]),
        ("auto", 4, 1, [0, 1]),
        ("auto", 4, 3, [0, 1]),
        ("auto", 4, 0, [2, 3]),
        ("auto", 2, 0, [0, 1]),
        ("auto", 1, 0, [0]),
        ("auto", 0, 0, ["cpu", "cpu"]),
        ("cuda:3", 4, 2, [3, 3]),
        ("cuda:1", 2, 2, [1, 0]),
        ("cuda:0", 3, 2, [2, 0]),
        ("cuda:0", 1, 2, [0]),
        ("cpu", 2, 2, ["cpu", "cpu"]),
    ],
)
def test_each_ranks_device(setting, gpus, stage, expected):
    node = topology(gpus, len(expected))
    devices = [str(place_teacher(setting, node, rank, stage).device) for rank in range(len(expected))]
    assert devices == [each if each == "cpu" else f"cuda:{each}" for each in expected]


def test_only_the_rank_that_moves_says_so():
    reasons = [place_teacher("cuda:1", topology(2, 2), rank, 2).reason for rank in range(2)]
    assert ["cuda:1 holds this rank's student" in reason for reason in reasons] == [False, True]


@pytest.mark.parametrize("gpus", [0, 2])
def test_a_device_that_does_not_exist(gpus):
    with pytest.raises(UserError, match=f"cuda:2, but this node has {gpus} visible"):
        place_teacher("cuda:2", topology(gpus, 1), 0, 2)


def test_a_second_view_goes_where_its_model_was_placed():
    teachers = {"view": {"model": "large"}, "other": {"model": "small"}}
    config = make_config({"teacher": {"model": "large", "placement": "cuda:1"}, "teachers": teachers})
    world = World(0, 1, 0, Topology(2, (torch.device("cuda:0"),)), None)
    devices = place_teachers(config, ["teacher", "teachers.view", "teachers.other"], world)
    assert [store.device.index for store in devices.values()] == [1, 1, 0]


@pytest.mark.parametrize(("gpus", "expected"), [(8, [[2, 4, 6], [3, 5, 7]]), (7, [[2, 4], [3, 5]]), (4, [[2], [3]])])
def test_each_rank_spans_an_equal_share_of_the_free_gpus(gpus, expected):
    places = [place_teacher("span", topology(gpus, 2), rank, 2) for rank in range(2)]
    assert [[each.index for each in place.homes or [place.device]] for place in places] == expected
    assert [place.device.index for place in places] == [2, 3]


def test_spanning_needs_a_free_gpu_for_each_rank():
    with pytest.raises(UserError, match=r"span, but this node has 1 free GPU.* for 3 rank.*sharded"):
        place_teacher("span", topology(4, 3), 0, 2)


def test_a_second_view_joins_shards_in_host_memory_and_a_served_teacher_has_no_place():
    teachers = {"view": {"model": "large"}, "far": {"model": "large", "url": "127.0.0.1:1"}}
    config = make_config({"teacher": {"model": "large", "placement": "sharded", "offload": True}, "teachers": teachers})
    ours, view = choose_teacher_placements(
        config, ["teacher", "teachers.view", "teachers.far"], topology(2, 2), 1, 4
    ).values()
    assert ours == view and (ours.device.index, ours.homes, ours.is_sharded) == (1, (torch.device("cpu"),), True)
