"""The argument parser of the `opsd` command. It imports no library, so that `opsd --help` is fast."""

import argparse
import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

_Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

# The only settings that `opsd chat` accepts.
CHAT_SETTINGS = tuple(
    f"--student.{name}" for name in ("chat_template_kwargs", "dtype", "processor", "quantization", "revision")
)


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all `opsd` commands.

    It does not know settings such as `--train.steps 20`. Call `parse_known_args`, which returns those separately.
    """
    parser = argparse.ArgumentParser(prog="opsd", description="On-policy self-distillation for vision-language models.")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_train(commands)
    _add_check(commands)
    _add_plan(commands)
    _add_probe(commands)
    _add_eval(commands)
    _add_grade(commands)
    _add_convert(commands)
    _add_export(commands)
    _add_chat(commands)
    _add_report(commands)
    _add_compare(commands)
    _add_dashboard(commands)
    return parser


def _add_command(
    commands: _Commands, name: str, summary: str, description: str, **help_texts: Any
) -> argparse.ArgumentParser:
    """Add a command, and return its parser. `opsd --help` shows `summary`, and the command's help shows the rest."""
    return commands.add_parser(name, allow_abbrev=False, help=summary, description=description, **help_texts)


def _add_config_command(
    commands: _Commands, name: str, summary: str, description: str, flags_usage: str = ""
) -> argparse.ArgumentParser:
    """Add a command that requires `--config` and accepts any setting, and return its parser.

    `flags_usage` shows the command's other flags in its usage line.
    """
    usage = f"opsd {name} --config FILE {flags_usage}[--section.key VALUE ...]"
    epilog = "Any setting can follow, as in: --train.steps 20 --student.lora.r 8 --output_dir runs/trial"
    command = _add_command(commands, name, summary, description, usage=usage, epilog=epilog)
    command.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as opsd.yaml")
    return command


def _add_train(commands: _Commands) -> None:
    """Add `opsd train` to the parser."""
    _add_config_command(
        commands,
        "train",
        "train a student on its own samples, scored by a teacher",
        "Train a student on its own samples, scored by a teacher. The same command resumes a run that was stopped.",
    )


def _add_check(commands: _Commands) -> None:
    """Add `opsd check` to the parser."""
    _add_config_command(
        commands,
        "check",
        "validate a run's settings and data, without loading weights",
        "List every bad row, give token lengths, and show the first prompts as both models will see them.",
    )


def _add_plan(commands: _Commands) -> None:
    """Add `opsd plan` to the parser."""
    plan = _add_config_command(
        commands,
        "plan",
        "tell whether a run will fit, without weights or a GPU",
        "Work out each GPU's peak by part, host memory, a checkpoint's size and a step's FLOPs. "
        "If the run does not fit, give the cheapest change of settings that does.",
        "--gpus N --gpu-memory GB [--nodes N] [--ranks N] [--json] ",
    )
    plan.add_argument("--gpus", type=_above_zero(int), required=True, metavar="N", help="on all nodes, without vLLM's")
    plan.add_argument("--gpu-memory", type=_above_zero(float), required=True, metavar="GB", help="of one GPU")
    plan.add_argument("--nodes", type=_above_zero(int), metavar="N", help="default: one for every 8 GPUs")
    plan.add_argument(
        "--ranks", type=_above_zero(int), metavar="N", help="default: all GPUs, or half if teachers have their own"
    )
    plan.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def _add_probe(commands: _Commands) -> None:
    """Add `opsd probe` to the parser."""
    _add_config_command(
        commands,
        "probe",
        "tell whether a teacher will help, before any training",
        "Compare the student's accuracy with the teacher's and with three controls, and give a verdict.",
    )


def _add_eval(commands: _Commands) -> None:
    """Add `opsd eval` to the parser."""
    evaluate = _add_config_command(
        commands,
        "eval",
        "score a model or a checkpoint on the held-out rows",
        "Report accuracy with its interval, and pass@k if --eval.samples is given. Writes predictions.jsonl.",
        "[--checkpoint PATH] ",
    )
    evaluate.add_argument(
        "--checkpoint", metavar="PATH", help="a run's folder, a checkpoint or a model; default: student.model"
    )


def _add_grade(commands: _Commands) -> None:
    """Add `opsd grade` to the parser."""
    grade = _add_command(
        commands,
        "grade",
        "try a grader on a file of replies, without a model",
        "Each line of FILE has a reply's `text`, and its `answer` or `bbox`. "
        "Prints a JSON line for each, with `correct` and `score`.",
        usage="opsd grade FILE [--config FILE] [--data.answer_match NAME] [--reward.KEY VALUE ...]",
        epilog="For example: opsd grade replies.jsonl --data.answer_match exact --reward.extract last_number",
    )
    grade.add_argument("--config", metavar="FILE", help="a YAML file or a recipe, whose grader and rewards are used")


def _add_convert(commands: _Commands) -> None:
    """Add `opsd convert` to the parser."""
    convert = _add_command(
        commands,
        "convert",
        "print a data file as native JSONL",
        "Print a file or dataset as native JSONL, with absolute media paths, and name the columns that go "
        "into no prompt, answer or medium. Training does not need this.",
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


def _add_export(commands: _Commands) -> None:
    """Add `opsd export` to the parser."""
    export = _add_command(
        commands,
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


def _add_chat(commands: _Commands) -> None:
    """Add `opsd chat` to the parser."""
    chat_settings = ", ".join(CHAT_SETTINGS)
    chat = _add_command(
        commands,
        "chat",
        "talk to a model in the terminal, or print one reply",
        "Talk to a model, or with --prompt print one greedy reply and exit. MODEL is a name on the hub, a model's or "
        "an adapter's folder, a run folder or a checkpoint.",
        usage="opsd chat MODEL [--prompt TEXT] [--image FILE] [OPTION ...]",
        epilog=f"It also takes {chat_settings}. A run's model has that run's by default.",
    )
    chat.add_argument("--prompt", metavar="TEXT", help="print the reply to this, and exit")
    chat.add_argument(
        "--image", type=Path, action="append", default=[], metavar="FILE", help="for the first message; may be repeated"
    )
    chat.add_argument("--system", metavar="TEXT", help="the system turn")
    chat.add_argument(
        "--max-new-tokens", type=_above_zero(int), default=1024, metavar="N", help="of a reply; default: 1024"
    )
    chat.add_argument(
        "--temperature", type=_parse_temperature, default=0.0, metavar="T", help="default: 0, which is greedy"
    )


def _add_report(commands: _Commands) -> None:
    """Add `opsd report` to the parser."""
    report = _add_command(
        commands,
        "report",
        "write a run's curves and samples as one HTML page",
        "Write a page that needs no account and no network: curves, scores, warnings, settings, and "
        "samples with each token's divergence. The job may still be running. Several runs' curves are overlaid.",
    )
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN_DIR", help="a run's output_dir")
    report.add_argument("--output", type=Path, metavar="FILE", help="default: report.html in the first RUN_DIR")


def _add_compare(commands: _Commands) -> None:
    """Add `opsd compare` to the parser."""
    compare = _add_command(
        commands,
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


def _add_dashboard(commands: _Commands) -> None:
    """Add `opsd dashboard` to the parser."""
    dashboard = _add_command(
        commands,
        "dashboard",
        "save opsd's dashboard to a W&B project",
        "Save a new view to a W&B project, with panels for KL, accuracy, samples, rewards and speed. "
        "It needs `wandb login`, and prints the view's address.",
    )
    dashboard.add_argument("--entity", help="a W&B user or team; default: $WANDB_ENTITY, or your default one")
    dashboard.add_argument("--project", help="default: $WANDB_PROJECT, or opsd")
    dashboard.add_argument("--name", default="opsd", help="of the view; default: opsd")
    dashboard.add_argument("--dry-run", action="store_true", help="print the sections and panels, and save nothing")


def _above_zero(number_type: Callable[[str], float]) -> Callable[[str], float]:
    """Return an argparse `type` that converts with `number_type`, and accepts only finite values above zero."""

    # argparse quotes this function's name: "invalid number value".
    def number(text: str) -> float:
        value = number_type(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"should be above 0, not {text}")
        return value

    return number


def _parse_temperature(text: str) -> float:
    """Convert the value of `--temperature`, which must be finite and at least 0."""
    with contextlib.suppress(ValueError):
        temperature = float(text)
        if 0 <= temperature < math.inf:
            return temperature
    raise argparse.ArgumentTypeError(f"should be a number from 0 up, not {text}")
