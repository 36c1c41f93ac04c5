import pytest

from opsd.plugins import object_contents

CELL = """
import functools, re, threading, torch
SETTINGS = {"beta": 0.5, "pattern": re.compile("a+"), "lock": threading.Lock(), "case": str.lower}
WEIGHTS = torch.tensor([1.0, 2.0])
unused = 1

@functools.cache
def half(x): return x / 2

class Loss:
    floor = 0
    def __init__(self, scale): self.scale = scale
    @functools.cached_property
    def twice(self): return 2 * self.scale
    def __call__(self, batch, shift=3, *, power=1):
        return [half(x) * self.scale * SETTINGS["beta"] * WEIGHTS + 7 for x in batch]

given = functools.partial(Loss(4).__call__, power=5)
"""


def contents(source):
    cell = {"__name__": "__main__"}
    exec(source, cell)
    return object_contents(cell["given"])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("0.5", "0.9", "SETTINGS"),
        ("a+", "b+", "SETTINGS"),
        ("2.0]", "3.0]", "WEIGHTS"),
        ("Loss(4)", "Loss(8)", "self.scale"),
        ("floor = 0", "floor = 1", "Loss.floor"),
        ("shift=3", "shift=4", "shift"),
        ("power=5", "power=6", "power"),
    ],
)
def test_a_changed_value_is_named(old, new, named):
    before = contents(CELL)
    after = contents(CELL.replace(old, new))
    assert after.bytecode == before.bytecode
    assert [name for name in before.values if before.values[name] != after.values[name]] == [named]


@pytest.mark.parametrize(("old", "new"), [("x / 2", "x / 3"), ("+ 7", "+ 8")])
def test_changed_code_is_seen_in_helpers_and_comprehensions(old, new):
    assert contents(CELL.replace(old, new)).bytecode != contents(CELL).bytecode


def test_what_it_does_not_read_makes_no_difference():
    assert contents("# a remark\n" + CELL.replace("unused = 1", "unused = 2")) == contents(CELL)
