"""The README.md of a trained model: what it was made from, how it scored, and how to load it."""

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
    """The model card of a run's weights at one step. It may be published, so it reveals nothing about the machine."""

    identity: RunIdentity
    base: PretrainedModel  # the whole model that the run's weights apply to
    step: int
    run_folder: Path | None  # None for a checkpoint that was moved out of its run
    repository: str | None = None  # on the hub, if the model goes there

    def text(self, is_adapter: bool) -> str:
        """Return the card as Markdown with YAML front matter, for an adapter or for a whole model.

        If writing the body fails, it warns and returns only the front matter, so that the trained weights are still
        saved.
        """
        metadata = yaml.safe_dump(self._metadata(is_adapter), sort_keys=False)
        front_matter = f"---\n{metadata}---\n"
        try:
            with as_user_error("The model card holds only its metadata"):
                body = as_plain_text(self._body(is_adapter))
                return f"{front_matter}\n{body}\n"
        except UserError as error:
            log.warning(error)
            return front_matter

    def _metadata(self, is_adapter: bool) -> dict[str, Any]:
        """Return the card's front matter, from which the hub takes its library, task, tags and base model."""
        metadata: dict[str, Any] = {
            "library_name": "peft" if is_adapter else "transformers",
            "pipeline_tag": "image-text-to-text" if self.base.family.modalities else "text-generation",
            "tags": ["opsd", "lora"] if is_adapter else ["opsd"],
        }
        if self.base.revision:  # the hub refuses a base that is not one of its own models
            metadata["base_model"] = self.base.name
            metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
        return metadata

    def _body(self, is_adapter: bool) -> str:
        """Return the card's Markdown: the model's origins, its scores, code that loads it, and the run's settings."""
        config = build_config(self.identity.settings, {})
        settings = public_settings(config)
        run_folder = self.run_folder or Path(config.output_dir)
        title = self.repository or run_folder.resolve().name
        form = "a LoRA adapter" if is_adapter else "a whole model"
        trainer = f"opsd {self.identity.version}" if self.identity.version else "opsd"
        template_kwargs = settings["student"].get("chat_template_kwargs", {})
        snippet = loading_snippet(self.base.family, is_adapter, self.repository, template_kwargs, self.identity)
        paragraphs = [
            f"# {_code_span(title)}",
            f"This is {form}, at step {self.step} of a run of {trainer}, a trainer for on-policy distillation.",
            "\n".join(f"- {fact}" for fact in self._origins(config)),
            "## Scores",
            self._scores_table(),
            "## Loading",
            _code_block(snippet, "python"),
        ]
        if is_adapter and self.base.quantization:
            paragraphs.append(_UNQUANTIZED_BASE)
        paragraphs += [
            "## Settings",
            "Settings that are not listed had their defaults. Local paths are shortened, and addresses, credentials "
            "and the texts that plug-ins were given are hidden.",
            _code_block(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=120), "yaml"),
        ]
        return "\n\n".join(paragraphs)

    def _origins(self, config: Config) -> list[str]:
        """Return a line of Markdown for each origin of the weights: base model, teachers and any parent run."""
        base = self.base
        place = f"at commit `{base.revision}`" if base.revision else "a local folder"
        facts = [f"Base model: {_code_span(public_name(base.name))}, {place}"]
        if self.identity.base_model != base.name:
            facts.append(f"Started from: {_code_span(public_name(self.identity.base_model))}")
        if base.quantization:
            facts.append(f"Trained with the base's weights quantized to {base.quantization}")
        facts += self._teachers(config)
        fork = read_fork_origin(self.run_folder) if self.run_folder else None
        if fork:
            facts.append(f"Forked from: {_code_span(public_name(str(fork.run)))}, at step {fork.step}")
        return facts

    def _teachers(self, config: Config) -> list[str]:
        """Return a line of Markdown for each teacher that the run has used."""
        teachers = [(TEACHER, "Teacher", config.teacher)]
        for name, teacher in config.teachers.items():
            teachers.append((role_of(name), f"Teacher {_code_span(name)}", teacher))
        purpose = "" if config.loss.routing.needs_samples else ", for evaluation only"

        lines = []
        for role, label, teacher in teachers:
            # The settings describe a teacher even if nothing uses it, but only a used one has digests.
            was_used = any(key.startswith(f"{role}.") for key in self.identity.fingerprints)
            if was_used:
                lines.append(f"{label}{purpose}: {_describe_teacher(teacher)}")
        return lines

    def _scores_table(self) -> str:
        """Return a Markdown table of the held-out scores at step 0 and at the card's step, where recorded."""
        history = read_metrics(self.run_folder) if self.run_folder else []
        evaluations = {line["step"]: line for line in history if is_evaluation(line)}
        steps = [step for step in sorted({0, self.step}) if step in evaluations]
        remark = f"No scores are recorded for step {self.step}." if self.step not in steps else ""
        if not steps:
            return remark

        header = ["Metric", "Meaning", *(f"Step {step}" for step in steps)]
        rows = [header, ["---"] * len(header)]
        for metric, (number_format, meaning) in _SCORES.items():
            values = [evaluations[step].get(metric) for step in steps]
            if any(value is not None for value in values):
                cells = ["" if value is None else format(value, number_format) for value in values]
                rows.append([f"`{metric}`", meaning, *cells])
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return f"{table}\n\n{remark}".rstrip()


def _describe_teacher(teacher: TeacherSettings) -> str:
    """Return a phrase for the card that says which weights a teacher has, and how they are quantized."""
    description = _TEACHERS_FROM_THE_STUDENT.get(teacher.model) or _code_span(public_name(teacher.model))
    if teacher.quantization:
        description += f", quantized to {teacher.quantization}"
    return description


def _code_span(text: str) -> str:
    """Format a user's text as a Markdown code span on one line, so that nothing in it counts as markup."""
    one_line = " ".join(text.splitlines())
    if "`" not in one_line:
        return f"`{one_line}`"
    ticks = _more_backticks_than(one_line)
    return f"{ticks} {one_line} {ticks}"


def _code_block(text: str, language: str) -> str:
    """Format text as a fenced Markdown code block, whose fence no backticks in the text can close."""
    fence = _more_backticks_than(text).ljust(3, "`")
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _more_backticks_than(text: str) -> str:
    """Return a run of backticks that is one longer than the longest run in `text`."""
    longest_run = max(re.findall("`+", text), key=len, default="")
    return longest_run + "`"
