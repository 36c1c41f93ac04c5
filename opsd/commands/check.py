"""`opsd check`: the part of a run's start-up that needs no weights, with a report on the data and the plug-ins."""

import logging
import re
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from opsd.commands.check_splits import show_splits
from opsd.config import Config, is_import_path
from opsd.data import DataOrder, image_budget_at
from opsd.distributed import single_process_world
from opsd.errors import UserError
from opsd.method import Method
from opsd.models import PretrainedModel, encode, warn_of_plain_paths
from opsd.plugins import Plugin
from opsd.preprocessing import Dataset, Split, open_inputs, with_image_budget
from opsd.reporting import set_up_console_logging
from opsd.setup import load_callbacks
from opsd.types import Example

log = logging.getLogger(__name__)


class _LeakCounter:
    """A counter of the examples whose gold answer appears in the student's prompt, where the student could copy it."""

    def __init__(self) -> None:
        self.count = 0
        self.first_leak = ""  # the file, line and answer of the first such example

    def __call__(self, example: Example, _: object) -> None:
        """Count `example` if its prompt contains an answer. Multiple-choice prompts always do, and are skipped."""
        if example.options:
            return
        prompt = "\n".join(message.text for message in example.student.messages).casefold()
        for answer in example.answers:
            text = answer.strip().casefold()
            is_option_letter = len(text) == 1 and text.isalpha()
            if is_option_letter or text not in prompt:
                continue
            # Match only a whole word or number: 5 is not in 2015, nor in 3.5.
            if re.search(rf"(?<!\w)(?<!\d[.,]){re.escape(text)}(?!\w|[.,]\d)", prompt):
                self.count += 1
                self.first_leak = self.first_leak or f"{example.origin}: {answer!r:.80}"
                return


def check(config: Config) -> None:
    """Validate a run's settings, rows and plug-ins without loading weights, and print lengths and the first prompts.

    Raises:
        UserError: If any row is bad and `data.skip_bad_rows` is not set. All bad rows are listed first.
    """
    set_up_console_logging(is_main=True)
    world = single_process_world()
    leaks = _LeakCounter()
    callbacks = load_callbacks(config)
    with tempfile.TemporaryDirectory() as charts:
        inputs = open_inputs(
            config,
            world,
            Path(charts),
            training_ranks=config.train.sequence_parallel_size,  # the fewest that could run it
            list_bad_rows=True,
            inspect=leaks,
        )
        warn_of_plain_paths(inputs.models, config.train)
        data = inputs.data
        _show_data_summary(data, config)

        first_example = with_image_budget(data.train[0], image_budget_at(1, config), config)
        for model in inputs.models:
            if model.role in first_example.views:
                _show_prompt(first_example, model)
            if context := inputs.method.views.after_sampling.get(model.role):
                log.info(f"In training, the context {context.plugin.name} rewrites that prompt for each sample.")
        show_splits(first_example, inputs.student, inputs.teachers, config)
        if data.retained:
            _show_prompt(data.retained.prompts.at_largest_image_budget(0), inputs.student)
        _show_plugins(inputs.method, callbacks)

    if leaks.count:
        log.warning(
            f"The answer shows in the student's prompt in {leaks.count} example(s), first at {leaks.first_leak}. "
            "That is harmless where the prompt lists choices."
        )
    if data.skipped and not config.data.skip_bad_rows:
        raise UserError(f"{len(data.skipped)} bad row(s) are listed above. Mend them, or set data.skip_bad_rows.")
    log.info(f"{len(data.skipped)} bad row(s) will be skipped." if data.skipped else "No bad rows.")


def _show_data_summary(data: Dataset, config: Config) -> None:
    """Print a table of the prompt lengths in each data source, and how many epochs the run will make."""
    log.info(f"\n{'Prompt tokens':<32}{'examples':>10}{'least':>8}{'median':>8}{'95%':>8}{'most':>8}")
    splits = {"train": data.train, "held out": data.held_out}
    if data.retained:
        splits["retained"] = data.retained.prompts
    for title, split in splits.items():
        for number, source in enumerate(split.sources):
            source_split = split.where(split.entries["source"] == number)
            _show_lengths(f"{title}, {source.name}", source_split)
    order = DataOrder.from_config(config, data.train.sizes)
    epochs = order.draws / len(data.train)
    log.info(f"\n{order.steps} steps draw {order.draws} examples: {epochs:.2f} epochs.")


def _show_plugins(method: Method, callbacks: Sequence[Plugin]) -> None:
    """Print which values each of the user's objectives uses, and which plug-ins passed their trial call."""
    for name, term in method.terms.items():
        if isinstance(term.function, Plugin):
            values = [f"{role}'s {what}" if role else what for what, role in term.reads]
            description = ", ".join(sorted(values)) or "the student alone"
            log.info(f"\nThe objective {name} reads {description}.")
    names = [plugin.name for plugin in (*method.plugins, *callbacks) if is_import_path(plugin.name)]
    if names:
        log.info(f"\nThese plug-ins passed their trial: {', '.join(names)}.")


def _show_lengths(title: str, split: Split) -> None:
    """Print the least, median, 95th-percentile and greatest prompt length, for the student and for any teachers."""
    if not len(split):
        return
    has_teachers = split.views.choices or split.views.others
    roles = ("student", "teacher") if has_teachers else ("student",)
    for role in roles:
        percentiles = np.percentile(split.entries[f"{role}_length"], [0, 50, 95, 100], method="higher")
        label = f"{title}, {role}"
        cells = "".join(f"{length:>8}" for length in percentiles)
        log.info(f"{label:<32}{len(split):>10}{cells}")


def _show_prompt(example: Example, model: PretrainedModel) -> None:
    """Print an example's prompt as `model` receives it, decoded from the ids.

    A run of image or video placeholders is shortened to one, followed by `*` and the run's length.
    """
    ids = encode(model.family, example.views[model.role]).ids.tolist()
    placeholder_ids = model.family.placeholder_ids
    text = ""
    for placeholder, run in groupby(ids, lambda token: token if token in placeholder_ids else None):
        tokens = list(run)
        if placeholder is None:
            text += model.tokenizer.decode(tokens)
        else:
            text += f"{model.tokenizer.decode(tokens[:1])}*{len(tokens)}"
    log.info(f"\nThe {model.role}'s prompt for {example.origin}, {len(ids)} tokens:\n{text}")
