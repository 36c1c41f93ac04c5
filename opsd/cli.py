"""The entry point of the `opsd` command: it runs a command, and turns its errors into messages and exit statuses.

Heavy imports wait until the settings are known to be valid. The parser is in `opsd/commands/parser.py`.
"""

import argparse
import gc
import importlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from multiprocessing.process import BaseProcess
from typing import NoReturn

from opsd.commands.parser import CHAT_SETTINGS, build_parser
from opsd.errors import UserError, as_plain_text
from opsd.signals import Stopped, has_launcher, stop_with_launcher

# How long the other ranks wait, so that only rank 0 prints an error that they all have.
_GRACE_SECONDS = 5


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `opsd` command with `arguments`, which default to the process's, and exit non-zero if it fails."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a job's log may be Latin-1
    options, overrides = build_parser().parse_known_args(arguments)
    if has_launcher(os.environ):
        stop_with_launcher()
    workers_before = _running_workers()
    try:
        _run_command(options, overrides)
    except Stopped as stop:
        # The signal may have ended W&B's service too, whose exit hook would then print a traceback.
        _exit_at_once(128 + stop.signal)
    except UserError as error:
        if os.environ.get("RANK", "0") != "0":
            time.sleep(_GRACE_SECONDS)  # the launcher ends this rank as soon as rank 0 has left
        _fail(f"error: {error}", 1, _running_workers() - workers_before)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    except Exception:
        _fail(traceback.format_exc(), 1)


def _run_command(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    """Run the command that `options` names. `overrides` has the words that the parser did not recognise."""
    match options.command:
        case "train" | "check" | "plan" | "probe" | "eval":
            _run_with_config(options, overrides)
        case "grade":
            _run_grade(options, overrides)
        case "convert":
            _run_convert(options, overrides)
        case "chat":
            _run_chat(options, overrides)
        case _:
            _run_without_config(options, overrides)


def _run_with_config(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    """Load `--config` with the overriding settings, and call the command's function with it and the other flags."""
    from opsd.config import load_config

    config = load_config(options.config, overrides)
    flags = {key: value for key, value in vars(options).items() if key not in ("command", "config")}
    command = _import_command("evaluate" if options.command == "eval" else options.command)
    command(config, **flags)


def _run_grade(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    """Run `opsd grade` on the one file that is among the `overrides`."""
    from opsd.commands.grade import grade
    from opsd.config import load_config

    files, settings = _split_operands(overrides)
    config = load_config(options.config or None, settings, needs_run=False)
    if len(files) != 1 or not files[0]:
        received = ", ".join(files) or "none"
        raise UserError(f"opsd grade takes one FILE of replies, and got {received}.")
    try:
        grade(config, files[0])
    except BrokenPipeError:  # `| head`. Rewards may use sockets, so SIGPIPE cannot be left to end the process.
        os._exit(128 + signal.SIGPIPE)


def _run_chat(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    """Run `opsd chat` on the one model that is among the `overrides`, and reject settings that do not apply to it."""
    from opsd.config import load_config

    models, settings = _split_operands(overrides)
    flags = [word.partition("=")[0] for word in settings if word.startswith("--")]
    for flag in flags:
        top_setting = ".".join(flag.split(".")[:2])  # --student.processor.size belongs to --student.processor
        if top_setting not in CHAT_SETTINGS:
            raise UserError(f"opsd chat does not take {flag}. See opsd chat --help.")
    if len(models) != 1 or not models[0]:
        received = ", ".join(models) or "none"
        raise UserError(f"opsd chat takes one MODEL, and got {received}. Text goes in --prompt.")

    config = load_config(None, [*settings, f"--student.model={models[0]}"], needs_run=False)
    try:
        chat = _import_command("chat")
        chat(config, options.prompt, options.image, options.system, options.max_new_tokens, options.temperature)
    except BrokenPipeError:  # `| head`
        os._exit(128 + signal.SIGPIPE)


def _split_operands(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split command-line words into positional operands, and settings with their values.

    argparse cannot do this, since it does not know that a setting such as `--reward.extract` takes a value.
    """
    operands = []
    settings = []
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("--"):
            operands.append(word)
        elif "=" in word:
            settings.append(word)
        else:
            settings.append(word)
            settings.extend(itertools.islice(remaining, 1))  # its value, unless the words end here
    return operands, settings


def _run_convert(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    """Run `opsd convert`, with data settings built from `--config`, the overrides and the command's flags."""
    for pair in options.column:
        if "=" not in pair:
            raise UserError(f"--column {pair}: write FIELD=COLUMN, such as prompt=Question.")
    for word in overrides:
        if word.startswith("--") and not word.startswith("--data."):
            raise UserError(f"opsd convert does not take {word}. See opsd convert --help.")

    from opsd.commands.convert import convert
    from opsd.config import build_config, load_config

    source = {"path": options.file, "split": options.split, "subset": options.subset, "encoding": options.encoding}
    data = load_config(options.config or None, overrides, needs_run=False).data.model_dump()
    data["columns"] |= dict(pair.split("=", 1) for pair in options.column)
    if options.media_root:
        data["media_root"] = options.media_root
    if options.turns:
        data["turns"] = options.turns
    data |= {"train": source, "answer_match": "exact", "teacher_column": None}

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    config = build_config({"student": {"model": "unused"}, "data": data}, {})
    convert(config.data)


def _run_without_config(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    """Run a command that accepts no settings. Its function receives the parsed flags as keyword arguments."""
    if overrides:
        raise UserError(f"opsd {options.command} does not take {overrides[0]}. See opsd {options.command} --help.")
    flags = {key: value for key, value in vars(options).items() if key != "command"}
    command = _import_command(options.command)
    command(**flags)


def _import_command(name: str) -> Callable[..., None]:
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


def _running_workers() -> set[threading.Thread | BaseProcess]:
    """Return the threads and child processes that a normal exit would wait for."""
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    return {*threads, *multiprocessing.active_children()}


def _fail(message: str, status: int, left_running: Collection[threading.Thread | BaseProcess] = ()) -> NoReturn:
    """Print `message` to stderr, kill the child processes among `left_running`, and exit with `status`."""
    print(as_plain_text(message), file=sys.stderr, flush=True)
    for worker in left_running:
        if isinstance(worker, BaseProcess):
            worker.kill()
    # A normal exit can wait for ever: on a hung reward's threads, or on collective calls that other ranks have begun.
    if left_running or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        _exit_at_once(status)
    sys.exit(status)


def _exit_at_once(status: int) -> NoReturn:
    """Flush standard output and end the process, without running exit hooks or waiting for threads."""
    sys.stdout.flush()
    os._exit(status)
