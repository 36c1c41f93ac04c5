"""The `opsd` command. Heavy imports wait until the settings are known to be valid."""

import argparse
import contextlib
import gc
import importlib
import itertools
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from opsd.errors import UserError, as_plain_text
from opsd.signals import Stopped, has_launcher, stop_with_launcher

# How long the other ranks wait, so that only rank 0 prints an error that they all have.
_GRACE_SECONDS = 5
_CHAT_SETTINGS = tuple(
    f"--student.{name}" for name in ("chat_template_kwargs", "dtype", "processor", "quantization", "revision")
)


def main(arguments: Sequence[str] | None = None) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a job's log may be Latin-1
    options, overrides = _parser().parse_known_args(arguments)
    if has_launcher(os.environ):
        stop_with_launcher()
    earlier = _running()
    try:
        options.run(options, overrides)
    except Stopped as stop:
        # The signal may have ended W&B's service too, whose exit hook would then print a traceback.
        _exit_at_once(128 + stop.signal)
    except UserError as error:
        if os.environ.get("RANK", "0") != "0":
            time.sleep(_GRACE_SECONDS)  # the launcher ends this rank as soon as rank 0 has left
        _fail(f"error: {error}", 1, _running() - earlier)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    except Exception:
        _fail(traceback.format_exc(), 1)


def _run_config(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    from opsd.config import load_config

    config = load_config(options.config, overrides)
    own = {key: value for key, value in vars(options).items() if key not in ("command", "run", "config")}
    _command("evaluate" if options.command == "eval" else options.command)(config, **own)


def _above_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"should be above 0, not {text}")
        return value

    return number


def _temperature(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"should be a number from 0 up, not {text}")


def _grade(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    from opsd.commands.grade import grade
    from opsd.config import load_config

    files, settings = _split_operands(overrides)
    config = load_config(options.config or None, settings, needs_run=False)
    if len(files) != 1 or not files[0]:
        raise UserError(f"opsd grade takes one FILE of replies, and got {', '.join(files) or 'none'}.")
    try:
        grade(config, files[0])
    except BrokenPipeError:  # `| head`. Rewards may use sockets, so SIGPIPE cannot be left to end the process.
        os._exit(128 + signal.SIGPIPE)


def _chat(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    from opsd.config import load_config

    models, settings = _split_operands(overrides)
    for flag in (word.partition("=")[0] for word in settings if word.startswith("--")):
        if ".".join(flag.split(".")[:2]) not in _CHAT_SETTINGS:
            raise UserError(f"opsd chat does not take {flag}. See opsd chat --help.")
    if len(models) != 1 or not models[0]:
        raise UserError(f"opsd chat takes one MODEL, and got {', '.join(models) or 'none'}. Text goes in --prompt.")
    config = load_config(None, [*settings, f"--student.model={models[0]}"], needs_run=False)
    try:
        _command("chat")(
            config, options.prompt, options.image, options.system, options.max_new_tokens, options.temperature
        )
    except BrokenPipeError:  # `| head`
        os._exit(128 + signal.SIGPIPE)


def _split_operands(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate a command's operands from its settings. argparse cannot know that `--reward.extract` takes a value."""
    operands = []
    settings = []
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("--"):
            operands.append(word)
        elif "=" in word:
            settings.append(word)
        else:
            settings += [word, *itertools.islice(remaining, 1)]
    return operands, settings


def _convert(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    if unpaired := [pair for pair in options.column if "=" not in pair]:
        raise UserError(f"--column {unpaired[0]}: write FIELD=COLUMN, such as prompt=Question.")
    if foreign := [word for word in overrides if word.startswith("--") and not word.startswith("--data.")]:
        raise UserError(f"opsd convert does not take {foreign[0]}. See opsd convert --help.")

    from opsd.commands.convert import convert
    from opsd.config import build_config, load_config

    source = {"path": options.file, "split": options.split, "subset": options.subset, "encoding": options.encoding}
    data = load_config(options.config or None, overrides, needs_run=False).data.model_dump()
    data["columns"] |= dict(pair.split("=", 1) for pair in options.column)
    data |= {key: getattr(options, key) for key in ("media_root", "turns") if getattr(options, key)}
    data |= {"train": source, "answer_match": "exact", "teacher_column": None}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    convert(build_config({"student": {"model": "unused"}, "data": data}, {}).data)


def _run_plain(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    """The command's function takes the parser's options by their names."""
    if overrides:
        raise UserError(f"opsd {options.command} does not take {overrides[0]}. See opsd {options.command} --help.")
    _command(options.command)(**{key: value for key, value in vars(options).items() if key not in ("command", "run")})


def _command(name: str) -> Callable[..., None]:
    """Import a command's function, and keep the garbage collector away from what the import creates.

    torch and transformers create some 700,000 objects that live as long as the process. Each full collection would
    walk them all: several times during the import, and again at exit.
    """
    gc.disable()
    try:
        module = importlib.import_module(f"opsd.commands.{name}")
    finally:
        gc.freeze()
        gc.enable()
    return getattr(module, name)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opsd", description="On-policy self-distillation for vision-language models.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, about: str, run: Any = _run_plain, **texts: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, allow_abbrev=False, help=summary, description=about, **texts)
        command.set_defaults(run=run)
        return command

    def with_config(name: str, summary: str, about: str, own_flags: str = "") -> argparse.ArgumentParser:
        usage = f"opsd {name} --config FILE {own_flags}[--section.key VALUE ...]"
        epilog = "Any setting can follow, as in: --train.steps 20 --student.lora.r 8 --output_dir runs/trial"
        own = add(name, summary, about, _run_config, usage=usage, epilog=epilog)
        own.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as opsd.yaml")
        return own

    with_config(
        "train",
        "train a student on its own samples, scored by a teacher",
        "Train a student on its own samples, scored by a teacher. The same command resumes a run that was stopped.",
    )
    with_config(
        "check",
        "validate a run's settings and data, without loading weights",
        "List every bad row, give token lengths, and show the first prompts as both models will see them.",
    )
    plan = with_config(
        "plan",
        "tell whether a run will fit, without weights or a GPU",
        "Work out each GPU's peak by part, host memory, a checkpoint's size and a step's FLOPs. "
        "If the run does not fit, give the cheapest change of settings that does.",
        "--gpus N --gpu-memory GB [--nodes N] [--ranks N] [--json] ",
    )
    count = _above_zero(int)
    plan.add_argument("--gpus", type=count, required=True, metavar="N", help="on all nodes, without vLLM's")
    plan.add_argument("--gpu-memory", type=_above_zero(float), required=True, metavar="GB", help="of one GPU")
    plan.add_argument("--nodes", type=count, metavar="N", help="default: one for every 8 GPUs")
    plan.add_argument("--ranks", type=count, metavar="N", help="default: all GPUs, or half if teachers have their own")
    plan.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    with_config(
        "probe",
        "tell whether a teacher will help, before any training",
        "Compare the student's accuracy with the teacher's and with three controls, and give a verdict.",
    )
    with_config(
        "eval",
        "score a model or a checkpoint on the held-out rows",
        "Report accuracy with its interval, and pass@k if --eval.samples is given. Writes predictions.jsonl.",
        "[--checkpoint PATH] ",
    ).add_argument(
        "--checkpoint", metavar="PATH", help="a run's folder, a checkpoint or a model; default: student.model"
    )

    grade = add(
        "grade",
        "try a grader on a file of replies, without a model",
        "Each line of FILE has a reply's `text`, and its `answer` or `bbox`. "
        "Prints a JSON line for each, with `correct` and `score`.",
        _grade,
        usage="opsd grade FILE [--config FILE] [--data.answer_match NAME] [--reward.KEY VALUE ...]",
        epilog="For example: opsd grade replies.jsonl --data.answer_match exact --reward.extract last_number",
    )
    grade.add_argument("--config", metavar="FILE", help="a YAML file or a recipe, whose grader and rewards are used")

    convert = add(
        "convert",
        "print a data file as native JSONL",
        "Print a file or dataset as native JSONL, with absolute media paths, and name the columns that go "
        "into no prompt, answer or medium. Training does not need this.",
        _convert,
        epilog="Any data setting can follow the file, as in: --data.prompt_template '{{ passage }} {{ question }}'",
    )
    convert.add_argument("--config", metavar="FILE", help="a YAML file or a recipe, whose data settings are used")
    convert.add_argument("file", help="JSON, JSONL, CSV, TSV, Excel, Parquet, a folder, a pattern or a hub dataset")
    convert.add_argument("--media-root", metavar="DIR", help="where media paths start")
    convert.add_argument("--column", action="append", default=[], metavar="FIELD=COLUMN", help="as data.columns")
    convert.add_argument("--turns", choices=("last", "all"), help="which replies become examples")
    convert.add_argument("--split", help="of a dataset")
    convert.add_argument("--subset", help="of a dataset; or a workbook's sheet")
    convert.add_argument("--encoding", help="of a text file that is not Unicode, such as cp1252")

    export = add(
        "export",
        "write a checkpoint as a plain Hugging Face folder",
        "Write a checkpoint as a folder that plain transformers loads, with a model card, and upload it if asked. "
        "It needs no GPU and no launcher.",
    )
    export.add_argument("source", type=Path, help="a checkpoint, an adapter, or a run for its newest checkpoint")
    export.add_argument("destination", type=Path, help="a folder that does not exist yet")
    export.add_argument("--best", action="store_true", help="take the run's checkpoint of best held-out score")
    export.add_argument("--merge-lora", action="store_true", help="write whole weights in place of an adapter")
    export.add_argument("--base-model", metavar="MODEL", help="where student.model is now, if it has moved")
    export.add_argument("--push-to-hub", metavar="REPO", help="also upload the folder, as NAME or OWNER/NAME")
    visibility = export.add_mutually_exclusive_group()
    visibility.add_argument("--public", action="store_true", help="upload to a repository that everyone can read")
    visibility.add_argument("--private", dest="public", action="store_false", default=False, help="the default")

    chat = add(
        "chat",
        "talk to a model in the terminal, or print one reply",
        "Talk to a model, or with --prompt print one greedy reply and exit. MODEL is a name on the hub, a model's or "
        "an adapter's folder, a run folder or a checkpoint.",
        _chat,
        usage="opsd chat MODEL [--prompt TEXT] [--image FILE] [OPTION ...]",
        epilog=f"It also takes {', '.join(_CHAT_SETTINGS)}. A run's model has that run's by default.",
    )
    chat.add_argument("--prompt", metavar="TEXT", help="print the reply to this, and exit")
    chat.add_argument(
        "--image", type=Path, action="append", default=[], metavar="FILE", help="for the first message; may be repeated"
    )
    chat.add_argument("--system", metavar="TEXT", help="the system turn")
    chat.add_argument("--max-new-tokens", type=count, default=1024, metavar="N", help="of a reply; default: 1024")
    chat.add_argument("--temperature", type=_temperature, default=0.0, metavar="T", help="default: 0, which is greedy")

    report = add(
        "report",
        "write a run's curves and samples as one HTML page",
        "Write a page that needs no account and no network: curves, scores, warnings, settings, and "
        "samples with each token's divergence. The job may still be running. Several runs' curves are overlaid.",
    )
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN_DIR", help="a run's output_dir")
    report.add_argument("--output", type=Path, metavar="FILE", help="default: report.html in the first RUN_DIR")

    compare = add(
        "compare",
        "set runs side by side: settings, scores, drift and paired differences",
        "Print a table of the settings that differ, held-out accuracy and divergence, the paired differences from the "
        "first run, drift, tokens and time. Runs that differ only in seed are pooled. Also writes a page with overlaid "
        "curves, each run's gain against its drift, and the replies that changed most.",
    )
    compare.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="an output_dir, or a predictions.jsonl")
    compare.add_argument("--step", type=int, metavar="N", help="of the evaluation; default: each run's last")
    compare.add_argument("--source", metavar="NAME", help="one of several held-out sets; default: all together")
    compare.add_argument("--no-settings", action="store_true", help="print the table without them; the page keeps them")
    compare.add_argument("--output", type=Path, metavar="FILE", help="default: comparison.html in the first RUN")

    dashboard = add(
        "dashboard",
        "save opsd's dashboard to a W&B project",
        "Save a new view to a W&B project, with panels for KL, accuracy, samples, rewards and speed. "
        "It needs `wandb login`, and prints the view's address.",
    )
    dashboard.add_argument("--entity", help="a W&B user or team; default: $WANDB_ENTITY, or your default one")
    dashboard.add_argument("--project", help="default: $WANDB_PROJECT, or opsd")
    dashboard.add_argument("--name", default="opsd", help="of the view; default: opsd")
    dashboard.add_argument("--dry-run", action="store_true", help="print the sections and panels, and save nothing")
    return parser


def _running() -> set[threading.Thread | BaseProcess]:
    """The threads and processes that a normal exit would wait for."""
    return {*(thread for thread in threading.enumerate() if not thread.daemon), *multiprocessing.active_children()}


def _fail(message: str, status: int, left_running: Collection[threading.Thread | BaseProcess] = ()) -> NoReturn:
    print(as_plain_text(message), file=sys.stderr, flush=True)
    for each in left_running:
        if isinstance(each, BaseProcess):
            each.kill()
    # A normal exit can wait for ever: on a hung reward's threads, or on collective calls that other ranks have begun.
    if left_running or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        _exit_at_once(status)
    sys.exit(status)


def _exit_at_once(status: int) -> NoReturn:
    sys.stdout.flush()
    os._exit(status)
