from functools import partial

from opsd.plugins import fingerprint, name_of


def made(source):
    """As in a notebook whose cells have no file."""
    exec(source, cell := {"__name__": "__main__"})
    return cell["loss"]


def test_an_objects_fingerprint_follows_its_code_its_constants_and_its_helpers():
    source = (
        "SCALE = 1\nsteps = 5\nseen = []\ndef half(x): return x / 2\ndef loss(x): return SCALE * half(x) + len(seen)"
    )
    edits = [("SCALE = 1", "SCALE = 2"), ("x / 2", "x / 3"), (") + len", ") - len")]
    prints = [fingerprint(made(source.replace(*edit)), True) for edit in [("", ""), *edits]]
    assert len(set(prints)) == 4
    for edit in (("steps = 5", "steps = 6"), ("seen = []", "seen = [1]")):
        assert fingerprint(made(source.replace(*edit)), True) == prints[0]
    assert len({fingerprint(partial(made(source), x=x), True) for x in (1, 2, 1)}) == 2


def test_an_object_is_named_by_its_definition():
    class Mine:
        def method(self): ...

    names = [name_of(each).rpartition(":")[2] for each in (made, partial(made), lambda: 0, Mine, Mine(), Mine().method)]
    assert names == ["made", "made", "lambda", "Mine", "Mine", "method"]
