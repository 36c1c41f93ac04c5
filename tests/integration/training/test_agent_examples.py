"""The tools in examples/, called as a model would call them, and the settings that lie beside them."""

import pytest
from PIL import Image

import opsd
from examples.calculator import calculate
from opsd.confinement import Sandbox, SandboxError
from opsd.data import load_image
from tests.support.files import write_rows
from tests.support.hosting import answer, begin, call, open_environments  # noqa: F401
from tests.support.parts import read_examples


@pytest.mark.parametrize(
    ("expression", "result"),
    [(" (2 + 3.5) * 4", "22"), ("0.1 + 0.2", "0.3"), ("-2**2 - 1/8", "-4.125"), ("9876 * 1000", "9876000")],
)
def test_the_calculator_calculates(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize("expression", ["9**9**9", "1/0", "(-1)**0.5", "abs(1)", "'a' * 3", "1 << 9", "x", "True"])
def test_the_calculator_refuses_all_but_arithmetic_of_a_sensible_size(expression):
    with pytest.raises(ValueError, match=r"Use only numbers|undefined or too large"):
        calculate(expression)


def test_zooming_enlarges_the_part_that_was_asked_for(open_environments, tmp_path):  # noqa: F811
    chart = Image.new("RGB", (40, 20), "white")
    chart.paste("red", (20, 0, 40, 10))
    chart.save(tmp_path / "chart.png")
    rows = read_examples(write_rows(tmp_path / "rows.jsonl", [{"prompt": "How high?", "image": "chart.png"}]))
    (host,) = open_environments(environment="examples.zoom:Chart").executors_for(rows)
    host.reset().result()
    (image,) = host.call([call("zoom", left=50, top=0, right=100, bottom=50)]).result().observation.images
    assert load_image(image).getcolors() == [(40 * 20, (255, 0, 0))]
    assert "must lie between 0 and 100" in answer(host, "zoom", left=50, top=0, right=50, bottom=50)


def test_python_runs_confined(open_environments, tmp_path):  # noqa: F811
    (host,) = begin(open_environments(tools=["examples.python_tool:python"]))
    assert answer(host, "python", code="print(6 * 7)") == "42\n"
    assert answer(host, "python", code="print('a' * 5000)") == "a" * 1000 + "\n[The rest is left out.]"
    assert "PermissionError" in answer(host, "python", code=f"open({str(tmp_path / 'file')!r}, 'w')")
    assert not (tmp_path / "file").exists()
    outcome = opsd.run_python("print(input(), flush=True)\nwhile True: pass", stdin="hello", cpu_seconds=1)
    assert (outcome.stdout, outcome.timed_out) == ("hello\n", True)


def test_a_machine_that_cannot_confine_stops_the_run(open_environments, monkeypatch):  # noqa: F811
    def refuse(*_):
        raise SandboxError("Landlock could not be set up")

    monkeypatch.setattr(Sandbox, "run", refuse)
    (host,) = begin(open_environments(tools=["examples.python_tool:python"]))
    with pytest.raises(opsd.UserError, match=r"line 1: opsd\.run_python cannot confine programs here: Landlock"):
        answer(host, "python", code="print(1)")
