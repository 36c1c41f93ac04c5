"""Comparisons of whole run folders."""

import re

import pytest

from opsd.reporting.sample_files import read_samples
from tests.support.files import REPOSITORY, read_rows


def without_timings(folder):
    lines = read_rows(folder / "metrics.jsonl")
    return [{key: value for key, value in line.items() if not key.startswith(("time/", "memory/"))} for line in lines]


def verdicts(folder):
    """Without their images' paths, which may lie in the run's folder."""
    files = sorted(folder.glob("verdicts/*.jsonl"))
    return {path.name: [line | {"images": None} for line in read_rows(path)] for path in files}


def final_weights(folder):
    (file,) = folder.glob("final/*.safetensors")
    return file.read_bytes()


def checkpoint_names(result):
    return sorted(path.name for path in result.folder.glob("checkpoints/*"))


def undocumented(metrics):
    manual = (REPOSITORY / "docs/outputs.md").read_text()
    return [name for name in metrics if f"`{re.sub('^position/[^/]+', 'position/SPAN', name)}`" not in manual]


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def assert_identical(result, unbroken):
    assert without_timings(result.folder) == without_timings(unbroken.folder)
    assert result.rollouts == unbroken.rollouts
    assert read_samples(result.folder) == read_samples(unbroken.folder)
    assert verdicts(result.folder) == verdicts(unbroken.folder)
    assert final_weights(result.folder) == final_weights(unbroken.folder)


def assert_close(result, unbroken):
    assert result.rollouts == unbroken.rollouts
    for name in ("step", "loss", "grad_norm", "learning_rate"):
        assert [step[name] for step in result.steps] == pytest.approx([s[name] for s in unbroken.steps], rel=1e-4)
