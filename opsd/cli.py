"""The `opsd` command. Heavy imports wait until the settings are known to be valid."""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from opsd.errors import UserError
from opsd.signals import Stopped, has_launcher, stop_with_launcher

# How long other ranks leave rank 0 to report an error that they share.
_GRACE_SECONDS = 5


def main(arguments: Sequence[str] | None = None) -> None:
    options, overrides = _parser().parse_known_args(arguments)
    if has_launcher(os.environ):
        stop_with_launcher()
    try:
        options.run(options, overrides)
    except Stopped as stop:
        _fail("", 128 + stop.signal)
    except UserError as error:
        if os.environ.get("RANK", "0") != "0":
            time.sleep(_GRACE_SECONDS)  # the launcher ends this rank as soon as rank 0 has left
        _fail(f"error: {error}", 1)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    except Exception:
        _fail(traceback.format_exc(), 1)


def _train(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    from opsd.config.loading import load_config

    config = load_config(options.config, overrides)

    from opsd.trainer import train

    train(config)


def _export(options: argparse.Namespace, overrides: Sequence[str]) -> None:
    if overrides:
        raise UserError(f"opsd export does not take {overrides[0]}. See opsd export --help.")

    from opsd.export import export_checkpoint

    export_checkpoint(options.source, options.destination, options.best, options.merge_lora, options.base_model)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opsd", description="On-policy self-distillation for vision-language models.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        allow_abbrev=False,
        usage="opsd train --config FILE [--section.key VALUE ...]",
        help="train a student on its own samples, scored by a teacher",
        description="Train a student on its own samples, scored by a frozen teacher. "
        "The same command resumes a run that was stopped.",
        epilog="Any setting can follow, as in: --train.steps 20 --student.lora.r 8 --output_dir runs/trial",
    )
    train.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as opsd.yaml")
    train.set_defaults(run=_train)

    export = commands.add_parser(
        "export",
        allow_abbrev=False,
        help="write a checkpoint as a plain Hugging Face folder",
        description="Write a checkpoint as a folder that plain transformers loads. It needs no GPU and no launcher.",
    )
    export.add_argument("source", type=Path, help="a checkpoint's folder, or a run's folder for its newest checkpoint")
    export.add_argument("destination", type=Path, help="a folder that does not exist yet")
    export.add_argument("--best", action="store_true", help="take the run's checkpoint of best held-out accuracy")
    export.add_argument("--merge-lora", action="store_true", help="write whole weights in place of an adapter")
    export.add_argument("--base-model", metavar="MODEL", help="where student.model is now, if it has moved")
    export.set_defaults(run=_export)
    return parser


def _fail(message: str, status: int) -> NoReturn:
    if message:
        print(message, file=sys.stderr, flush=True)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # A normal exit can wait for ever on collective calls that other ranks have begun.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
