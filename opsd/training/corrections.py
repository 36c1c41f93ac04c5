"""Tells a run of version 0.1.0 which corrected faults change it from here on. docs/upgrading.md lists them all."""

import re
from collections.abc import Iterator, Sequence

from opsd.config import Config
from opsd.data import media_come_first, plain_name
from opsd.models import Family, end_of_turn
from opsd.preprocessing import Split
from opsd.types import ColumnRole, Example, ImageSlot

_BY_ROLE = {
    ColumnRole.OPTIONS: "multiple choice: the student is shown the options, and the answer is the letter",
    ColumnRole.SYSTEM: "the system column reaches the prompt, once",
    ColumnRole.TOOLS: "tools reach the prompt",
    ColumnRole.REJECTION: "a reply that is marked as rejected is no answer",
    ColumnRole.PREFERRED_ANSWER: "of several answer columns, the short one is the answer",
    ColumnRole.LISTED_ANSWERS: "a list of answers in a cell is read as a list",
    ColumnRole.BOX_BY_SIZE: "ScreenSpot's bbox is read as left, top, width, height",
    ColumnRole.OBJECTS: "ms-swift's objects fill the prompt's <ref-object> and give the bbox",
    ColumnRole.IMAGE_ID: "image_id names the row's image",
}
_EARLIER_ANSWERS = ("answer", "answers", "ground_truth", "completion", "response", "label", "solution", "output")


def of_example(example: Example, config: Config, families: Sequence[Family]) -> Iterator[str]:
    """`families` has the student's first."""
    yield from (_BY_ROLE[role] for role in example.roles.values() if role in _BY_ROLE)
    for column in (key for key, role in example.roles.items() if role == ColumnRole.ANSWER and not config.data.columns):
        if plain_name(column) not in _EARLIER_ANSWERS:
            yield f"the column {column} is the answer"
    asked = [str(example.fields[key]) for key, role in example.roles.items() if role == ColumnRole.PROMPT]
    if example.student.images and any(re.search(r"<image[ _]?[0-9]{1,2}>", text) for text in asked):
        yield "a marker such as <image 1> is the place of that image, and no text"
    if example.student.prefill:
        yield "a prompt that ends in an assistant turn is continued (prefilled), and that turn is no answer"
    views = example.student, example.teacher
    if any("tool_calls" in message.extras for view in views for message in view.messages) or example.tool_call:
        yield "tool calls reach the prompt and the answer"
    if "sft" in config.loss.routing.objectives and example.answers:
        answer = example.answers[0]
        if answer in end_of_turn(families[0]) or "think>" in answer or families[0].control_tokens.occur_in(answer):
            yield "an sft target is the answer, as text, and the end of its turn"
    texts = [message.text for view in views for message in view.messages]
    if any(family.control_tokens.occur_in(text) for family in families for text in texts):
        yield "a special token such as <|im_end|> in a row's text stays text, and is no control token"
    if config.teacher.prompt_template or config.teacher.crop == "beside":
        first, *later = [each for each in example.student.messages if each.role == "user"]
        if not all(media_come_first(each.parts) for each in (first, *later)) or (
            config.teacher.crop and any(ImageSlot() in each.parts for each in later)
        ):
            yield "the teacher's images keep their places in the text"


def of_run(config: Config, is_evaluated: bool, stops_sooner: bool, is_bfloat16: bool) -> Iterator[str]:
    routing = config.loss.routing
    if is_bfloat16:
        yield "gradients are added up in float32 across micro-batches, where bfloat16 lost up to a few percent"
    if routing.depends_on_outcome or routing.needs_advantages:
        yield "grading: rewards see a reply's tags, and the built-in graders read more forms of an answer rightly"
    elif is_evaluated:
        yield "grading: held-out accuracy may move, since more forms of an answer are read rightly; losses do not"
    if stops_sooner and routing.needs_samples:
        yield "sampling stops at the teacher's end of turn too, and at the chat template's"
    if pins_only_the_processor(config):
        yield "a processor's revision pins the weights too"


def of_reading(split: Split, skipped_before: int, skipped: int) -> Iterator[str]:
    """Reasons why unchanged files may now give other rows. A fingerprint cannot tell those from an edit."""
    for source in split.sources:
        if source.rows.folder:
            yield "a folder gives what its files give one by one, with no guess at types or splits"
        if any(getattr(file, "decode", None) for file in source.rows.files):
            yield "a ClassLabel column gives its names, and a float32 column the digits that were written"
        if None in source.columns.values() or any(field.startswith(("answer_", "bbox_")) for field in source.columns):
            yield "data.columns chooses between two readings"
    if skipped != skipped_before:
        yield f"{skipped} bad row(s) are skipped, where {skipped_before} were"


def pins_only_the_processor(config: Config) -> bool:
    return any("revision" in side.processor for side in (config.student, config.teacher))
