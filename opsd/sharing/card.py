"""Writes the README.md of a trained model: what it was made from, how it scored, and how to load it."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from opsd.checkpoints import RunIdentity
from opsd.config import Config, TeacherSettings, build_config
from opsd.errors import UserError, as_plain_text, as_user_error
from opsd.models import PretrainedModel
from opsd.plugins import TEACHER, role_of
from opsd.reporting import read_fork_origin, read_metrics
from opsd.scores import ACCURACY, DIVERGENCE, DRIFT, TEACHER_ACCURACY, is_evaluation
from opsd.sharing.public_settings import public_name, public_settings
from opsd.sharing.snippet import loading_snippet

log = logging.getLogger(__name__)

# Each metric's format, and what it measures.
_SCORES = {
    ACCURACY: (".1%", "Right answers on held-out prompts"),
    TEACHER_ACCURACY: (".1%", "The teacher's right answers on them"),
    DIVERGENCE: (".4g", "The divergence from the teacher on held-out prompts"),
    DRIFT: (".4g", "The KL from the initial student on prompts from outside the task"),
}
_UNQUANTIZED_BASE = (
    "That code loads the base unquantized, so its replies can differ from those of the model that was trained. "
    "`opsd chat` quantizes the base as training did."
)
_TEACHERS_FROM_THE_STUDENT = {
    "self": "the student's initial weights",
    "live": "the student's current weights",
    "ema": "a moving average of the student's weights",
}


@dataclass(frozen=True)
class ModelCard:
    """The card of a run's weights at one step. It will be published, so it tells nothing of the machine."""

    identity: RunIdentity
    base: PretrainedModel  # the whole model that the run's weights lie over
    step: int
    run_folder: Path | None  # None for a checkpoint that was moved out of its run
    repository: str | None = None  # on the hub, if the model goes there

    def text(self, is_adapter: bool) -> str:
        """Return the card. A fault in it leaves only the metadata, since it must not cost the trained weights."""
        metadata = f"---\n{yaml.safe_dump(self._metadata(is_adapter), sort_keys=False)}---\n"
        try:
            with as_user_error("The model card holds only its metadata"):
                return f"{metadata}\n{as_plain_text(self._body(is_adapter))}\n"
        except UserError as error:
            log.warning(error)
            return metadata

    def _metadata(self, is_adapter: bool) -> dict[str, Any]:
        metadata: dict[str, Any] = {
            "library_name": "peft" if is_adapter else "transformers",
            "pipeline_tag": "image-text-to-text" if self.base.family.takes else "text-generation",
            "tags": ["opsd", "lora"] if is_adapter else ["opsd"],
        }
        if self.base.revision:  # the hub refuses a base that is not one of its own models
            metadata["base_model"] = self.base.name
            metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
        return metadata

    def _body(self, is_adapter: bool) -> str:
        config = build_config(self.identity.settings, {})
        settings = public_settings(config)
        title = self.repository or (self.run_folder or Path(config.output_dir)).resolve().name
        form = "a LoRA adapter" if is_adapter else "a whole model"
        trainer = f"opsd {self.identity.version}" if self.identity.version else "opsd"
        template_kwargs = settings["student"].get("chat_template_kwargs", {})
        snippet = loading_snippet(self.base.family, is_adapter, self.repository, template_kwargs, self.identity)
        paragraphs = [
            f"# {_code(title)}",
            f"This is {form}, at step {self.step} of a run of {trainer}, a trainer for on-policy distillation.",
            "\n".join(f"- {fact}" for fact in self._origins(config)),
            "## Scores",
            self._scores(),
            "## Loading",
            _fenced(snippet, "python"),
            *([_UNQUANTIZED_BASE] if is_adapter and self.base.quantization else []),
            "## Settings",
            "Settings that are not listed had their defaults. Local paths are shortened, and addresses, credentials "
            "and the texts that plug-ins were given are hidden.",
            _fenced(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=120), "yaml"),
        ]
        return "\n\n".join(paragraphs)

    def _origins(self, config: Config) -> list[str]:
        """List the models and the run that the weights come from."""
        base = self.base
        place = f"at commit `{base.revision}`" if base.revision else "a local folder"
        facts = [f"Base model: {_code(public_name(base.name))}, {place}"]
        if self.identity.base_model != base.name:
            facts.append(f"Started from: {_code(public_name(self.identity.base_model))}")
        if base.quantization:
            facts.append(f"Trained with the base's weights quantized to {base.quantization}")
        facts += self._teachers(config)
        if self.run_folder and (fork := read_fork_origin(self.run_folder)):
            facts.append(f"Forked from: {_code(public_name(str(fork.run)))}, at step {fork.step}")
        return facts

    def _teachers(self, config: Config) -> list[str]:
        """List the teachers that the run has used. The settings describe one even where nothing reads it."""
        teachers = {TEACHER: ("Teacher", config.teacher)}
        teachers |= {role_of(name): (f"Teacher {_code(name)}", teacher) for name, teacher in config.teachers.items()}
        purpose = "" if config.loss.routing.needs_samples else ", for evaluation only"
        return [
            f"{label}{purpose}: {_describe_teacher(teacher)}"
            for role, (label, teacher) in teachers.items()
            if any(part.startswith(f"{role}.") for part in self.identity.fingerprints)
        ]

    def _scores(self) -> str:
        """Write a table of the scores before training and at the written step."""
        history = read_metrics(self.run_folder) if self.run_folder else []
        evaluations = {line["step"]: line for line in history if is_evaluation(line)}
        steps = [step for step in sorted({0, self.step}) if step in evaluations]
        remark = f"No scores are recorded for step {self.step}." if self.step not in steps else ""
        if not steps:
            return remark
        rows = [["Metric", "Meaning", *(f"Step {step}" for step in steps)], ["---"] * (2 + len(steps))]
        for metric, (form, meaning) in _SCORES.items():
            values = [evaluations[step].get(metric) for step in steps]
            if any(value is not None for value in values):
                rows.append([f"`{metric}`", meaning, *("" if value is None else f"{value:{form}}" for value in values)])
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return f"{table}\n\n{remark}".rstrip()


def _describe_teacher(teacher: TeacherSettings) -> str:
    description = _TEACHERS_FROM_THE_STUDENT.get(teacher.model) or _code(public_name(teacher.model))
    if teacher.quantization:
        description += f", quantized to {teacher.quantization}"
    return description


def _code(text: str) -> str:
    """Write a user's text as a code span, in which Markdown reads no markup."""
    one_line = " ".join(text.splitlines())
    if "`" not in one_line:
        return f"`{one_line}`"
    ticks = _more_backticks_than(one_line)
    return f"{ticks} {one_line} {ticks}"


def _fenced(text: str, language: str) -> str:
    fence = _more_backticks_than(text).ljust(3, "`")
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _more_backticks_than(text: str) -> str:
    return "`" + max(re.findall("`+", text), key=len, default="")
