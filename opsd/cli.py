"""The `opsd` command. Heavy imports wait until the settings are known to be valid."""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

from opsd.errors import UserError

# How long other ranks leave rank 0 to report an error that they share.
_GRACE_SECONDS = 5


def main(arguments: Sequence[str] | None = None) -> None:
    options, overrides = _parser().parse_known_args(arguments)
    try:
        from opsd.config.loading import load_config

        config = load_config(options.config, overrides)

        from opsd.trainer import train

        train(config)
    except UserError as error:
        if os.environ.get("RANK", "0") != "0":
            time.sleep(_GRACE_SECONDS)  # the launcher ends this rank as soon as rank 0 has left
        _fail(f"error: {error}", 1)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    except Exception:
        _fail(traceback.format_exc(), 1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opsd", description="On-policy self-distillation for vision-language models.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        allow_abbrev=False,
        usage="opsd train --config FILE [--section.key VALUE ...]",
        help="train a student on its own samples, scored by a teacher",
        description="Train a student on its own samples, scored by a frozen teacher.",
        epilog="Any setting can follow, as in: --train.steps 20 --student.lora.r 8 --output_dir runs/trial",
    )
    train.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as opsd.yaml")
    return parser


def _fail(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # A normal exit can wait for ever on collective calls that other ranks have begun.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
