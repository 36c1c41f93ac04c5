"""A plug-in runs as its files now are, also in a process that has imported them before."""

import importlib
import os
import sys

import pytest

from opsd.errors import UserError
from opsd.plugins import import_plugin, imported_sources


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Each write has the same date, so that Python's compiled copy would pass for an edit of the same size."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        os.utime(path, (1e9, 1e9))

    yield write_file
    for name in [name for name in sys.modules if name.startswith("edited")]:
        del sys.modules[name]


def load(path="edited:value"):
    return import_plugin(path, "loss.routing", {})


@pytest.mark.parametrize("first_import", [load, lambda: importlib.import_module("edited")], ids=["opsd", "the user"])
def test_an_edited_file_runs_anew(write, first_import):
    write("edited.py", "value = 1")
    first_import()
    write("edited.py", "value = 2")
    assert load() == 2


def test_an_unchanged_file_keeps_its_state(write):
    write("edited.py", "value = []")
    assert load() is load()


@pytest.mark.parametrize(
    "source",
    [
        "from .scale import SCALE\ndef value(): return SCALE",
        "from edited import scale\ndef value(): return scale.SCALE",
        "def value():\n    from edited.scale import SCALE\n    return SCALE",
    ],
)
def test_an_edit_in_a_file_that_it_imports_reaches_every_plugin(write, source):
    write("edited/scale.py", "SCALE = 1")
    write("edited/first.py", source)
    write("edited/second.py", source)
    assert [load(f"edited.{name}:value")() for name in ("first", "second")] == [1, 1]
    before = imported_sources("edited.first:value")
    write("edited/scale.py", "SCALE = 2")
    assert imported_sources("edited.first:value") == before  # it still runs the earlier code
    assert [load(f"edited.{name}:value")() for name in ("first", "second")] == [2, 2]
    after = imported_sources("edited.first:value")
    assert [module for module in after if after[module] != before[module]] == ["edited.scale"]


@pytest.mark.parametrize(("edit", "cause"), [("other = 1", "no attribute 'value'"), ("value = (", "SyntaxError")])
def test_a_broken_edit_is_an_error_until_it_is_mended(write, edit, cause):
    write("edited.py", "value = 1")
    load()
    write("edited.py", edit)
    for _ in range(2):
        with pytest.raises(UserError, match=cause):
            load()
    write("edited.py", "value = 3")
    assert load() == 3


def test_libraries_are_neither_read_nor_run_again(write):
    write("edited.py", "import json, numpy, opsd\nvalue = 1")
    load()
    assert list(imported_sources("edited:value")) == ["edited"]
    load("numpy:mean")
    assert imported_sources("numpy:mean") == {}
