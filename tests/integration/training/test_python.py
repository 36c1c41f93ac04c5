"""`opsd.train`, and the code of the manual's two pages about writing code."""

import gc
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from functools import partial
from pathlib import Path

import datasets
import pytest
import torch
import yaml
from PIL import Image

import opsd
from examples.jsd import jsd
from opsd.config import with_value
from tests.support.files import REPOSITORY, read_rows
from tests.support.ranks import launch, run_function, run_ranks, train
from tests.support.runs import assert_identical, final_weights, without_timings
from tests.support.steps import around_each_step


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)


def test_the_page_on_plugins_leads_to_a_running_method(tmp_path, smol, rows):
    """Only the model, the rows and the length are replaced. `opsd.yaml` is the recipe."""
    (tmp_path / "my_method.py").write_text("\n\n".join(blocks("plugins.md", "python")))
    (tmp_path / "my_method.yaml").write_text(*blocks("plugins.md", "yaml"))
    small = f"--student.model {smol} --student.processor {{}} --data.train {rows} --data.eval {rows} --train.steps 2"
    for line in "".join(blocks("plugins.md", "bash")).splitlines():
        words = shlex.split(f"{line} {small} --logging.wandb disabled")[1:]
        output = run_ranks(tmp_path, words, prepare=partial(os.chdir, tmp_path)).succeeded().output
        assert words[0] == "train" or "passed their trial: my_method:confident_kl" in output
    first, second = (read_rows(tmp_path / "runs" / name / "metrics.jsonl")[2] for name in ("confident", "my_method"))
    assert "custom/sure" in first and second["custom/best_loss"] <= second["loss"]


def run_the_page_on_python(folder):
    os.chdir(folder)
    exec("\n".join(blocks("python.md", "python")), page := {"__name__": "__main__"})
    assert page["result"].metrics == read_rows("runs/a/metrics.jsonl") and page["result"].model_dir.is_dir()
    assert page["losses"] == [line["loss"] for line in read_rows("runs/b/metrics.jsonl")] and min(page["losses"]) > 0


def test_the_page_on_python(tmp_path, student, rows):
    """A file in the working directory takes the recipe's place."""
    small = {"student": {"model": student}, "data": {"train": rows}, "rollout": {"max_new_tokens": 4}}
    (tmp_path / "opsd.yaml").write_text(yaml.safe_dump(small))
    run_function(tmp_path, partial(run_the_page_on_python, tmp_path)).succeeded()
    for command in (["export", tmp_path / "runs/b", tmp_path / "model"], ["report", tmp_path / "runs/b"]):
        run_ranks(tmp_path, list(map(str, command))).succeeded()
    manual = (REPOSITORY / "docs/python.md").read_text().partition("## The public names")[2]
    listed = {name for row in re.findall(r"^\| (`.*?) \|", manual, re.M) for name in re.findall(r"\w+", row)}
    assert listed == {*opsd.__all__} and all(getattr(opsd, name) for name in listed)


def nested(settings):
    config = {"logging": {"wandb": "disabled", "rollouts_every": 1}}
    for key, value in settings.items():
        config = with_value(config, key.split("."), value)
    return config


def train_at_each_stage(folder, config):
    """A failure lies between the runs, and the last is in a thread."""
    before, models = dict(os.environ), []

    def note_weights(components, take, _):
        held = [weight for backbone in components.models.backbones for weight in backbone.parameters()]
        models.extend(map(weakref.ref, [*held, *components.engine.optimizer_state()]))
        return take()

    around_each_step(note_weights)
    for number, stage in enumerate((2, 3, 0, 2)):
        run = partial(opsd.train, config, output_dir=folder / str(number) / "run", train={"zero_stage": stage})
        if number == 1:
            with pytest.raises(opsd.UserError, match="lambda raised ZeroDivisionError"):
                run(output_dir=folder / "failed", loss={"routing": lambda batch: jsd(batch) * (1 // (2 - batch.step))})
            gc.collect()
        if number == 3 and "RANK" not in before:
            (thread := threading.Thread(target=run)).start()
            thread.join()
        result = run()
        assert [line["step"] for line in result.metrics if "loss" in line] == [1, 2]
        assert models and all(weight() is None for weight in models)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    assert [os.environ.get(name) for name in names] == [before.get(name) for name in names]
    assert torch.distributed.is_initialized() == ("RANK" in before)


@pytest.mark.parametrize("ranks", [1, 2])
def test_several_runs_in_one_process_equal_the_commands_and_leave_nothing_behind(tmp_path, resumable, ranks):
    settings = resumable | {"train.steps": 2}
    run_function(tmp_path, partial(train_at_each_stage, tmp_path, nested(settings)), ranks).succeeded()
    command = train(tmp_path / "command", settings | {"train.zero_stage": 2}, ranks).succeeded()
    for number in "03":
        assert without_timings(tmp_path / number / "run") == without_timings(command.folder)
        assert final_weights(tmp_path / number / "run") == final_weights(command.folder)


def test_twice_under_a_launcher(tmp_path, base):
    script = """
        import sys
        import opsd
        from examples.jsd import jsd

        first = opsd.train(sys.argv[2], loss={"routing": lambda batch: jsd(batch)})
        second = opsd.train(sys.argv[2], output_dir=first.output_dir / "second")
        assert abs(first.metrics[0]["loss"] - second.metrics[0]["loss"]) < 1e-6
    """
    (tmp_path / "script.py").write_text(f"import sys\nsys.path.append('.')\n{textwrap.dedent(script)}")
    launcher, settings = ["torchrun", "--nproc_per_node", "2"], base | {"train.zero_stage": 3}
    result = launch(tmp_path, launcher, settings, script=[str(tmp_path / "script.py")]).succeeded()
    assert result.output.count("on 2 rank(s)") == 2 and "Traceback" not in result.output


def train_on_a_dataset(folder, config, rows):
    def pictures(row, key):
        names = row.get(key, row.get("images", []))
        return [Image.open(Path(rows).parent / name) for name in names]

    def interrupt(event):
        if event.step == 3:
            os.kill(os.getpid(), signal.SIGINT)

    listed = [
        {"teacher_prompt": None, **row, **{key: pictures(row, key) for key in ("images", "teacher_images")}}
        for row in read_rows(rows)
    ]
    dataset = datasets.Dataset.from_list(listed)
    config = opsd.Config(**config | {"data": {"train": dataset, "eval": dataset}, "output_dir": folder / "run"})
    with pytest.raises(KeyboardInterrupt):
        opsd.train(config, callbacks=interrupt)
    with pytest.raises(opsd.UserError, match=r"data\.train has other rows"):
        opsd.train(config, data={"train": dataset.select(range(6))})
    for other, phrase in ((dataset.to_iterable_dataset(), "IterableDataset"), (dataset.with_transform(dict), "`map`")):
        with pytest.raises(opsd.UserError, match=phrase):
            opsd.train(config, data={"train": other})
    opsd.train(config)


def test_a_dataset_with_pictures_trains_as_its_file_does_and_resumes_after_ctrl_c(tmp_path, resumable, unbroken, rows):
    # With no DeepSpeed options, as `unbroken` has none: bits are equal only on the same engine.
    script = partial(train_on_a_dataset, tmp_path, nested(resumable), rows)
    result = run_ranks(tmp_path, None, prepare=script).succeeded()
    assert "Resuming after step 3" in result.output
    assert_identical(result, unbroken)


def test_importing_opsd_loads_no_library():
    code = "import sys, opsd; opsd.Callback, opsd.TokenBatch; assert not {'torch', 'pydantic'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
