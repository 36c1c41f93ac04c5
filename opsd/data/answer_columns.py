"""Selection of a row's gold answer, and of its own reply, which `sft` trains on."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opsd.data.chats.calls import are_calls
from opsd.data.chats.normal_form import as_plain_message, parse_turns
from opsd.data.chats.pieces import are_parts_of_a_reply
from opsd.data.chats.thoughts import split_thought
from opsd.data.chats.turns import Chat, Turn, has_more_than_text, is_chat, parse_chat_cell, read_chat, reply_text
from opsd.data.columns import Columns, is_blank, parse_cell
from opsd.data.names import COLUMN_NAMES, REPLY_KEYS, SHORT_ANSWER_KEYS
from opsd.errors import UserError
from opsd.types import ColumnRole

# Where verl, SQuAD, TriviaQA and VQA keep the accepted texts of an answer that is a mapping.
_INNER_KEYS = ("target", "text", "aliases", "answer")


class GoldAnswer(NamedTuple):
    """A row's gold answer, and where in the row it was found."""

    value: Any
    field: str  # the column's standard name, or "reply" if it is the last turn of the row's chat
    column: str  # the column's name in the file, for messages


@dataclass(frozen=True)
class RowEnding:
    """What a row has after its prompt.

    Attributes:
        answer: The gold answer, if there is one.
        reply: The row's own reply, if it has a thought or tool calls, which an answer's text cannot hold.
        earlier_turns: The turns before the last in a completion of several turns. They are appended to the prompt.
    """

    answer: GoldAnswer | None = None
    reply: Turn | None = None
    earlier_turns: Chat = field(default_factory=Chat)


def consume_ending(row: Columns, prompt: Sequence[Turn], last_turn: Turn | None, is_table: bool) -> RowEnding:
    """Find a row's gold answer and its own reply, and consume the columns that hold them.

    A reply that is not simply the answer is also stored as the field `response`, for a teacher's template.

    Args:
        prompt: The turns of the row's prompt, which a completion may repeat.
        last_turn: The assistant's turn that ended the row's chat, if one did.
        is_table: Whether the row is from a table, whose cells hold lists and chats as text.
    """
    ending = _EndingReader(row, prompt, is_table).consume(last_turn)

    is_last_turn_the_answer = ending.answer is not None and ending.answer.field == "reply"
    reply = ending.reply
    if reply is None and not is_last_turn_the_answer:
        reply = last_turn
    response = "" if reply is None else full_reply_text(reply)
    if response:
        row.fields.setdefault("response", response)
    return ending


def reply_as_answer(reply: Turn) -> str:
    """Return an assistant's turn as a gold answer: its text, or its tool calls as JSON if it only calls tools."""
    text = reply_text(reply)
    _, text_after_thought = split_thought(text)
    if text_after_thought.strip() or "tool_calls" not in reply:
        return text
    functions = [call["function"] for call in reply["tool_calls"]]
    return json.dumps(functions, ensure_ascii=False, default=str)


def full_reply_text(reply: Turn) -> str:
    """Return an assistant's turn as a single text, with its thought and its tool calls written in tags."""
    if not has_more_than_text(reply):
        return reply_text(reply)
    (message,) = parse_turns([reply], markers=False)
    return as_plain_message(message).text


@dataclass(frozen=True)
class _EndingReader:
    """The steps of `consume_ending`, which share its arguments."""

    row: Columns
    prompt: Sequence[Turn]
    is_table: bool

    def consume(self, last_turn: Turn | None) -> RowEnding:
        """Find the row's gold answer and its own reply, and consume their columns.

        The answer is the first that exists of: a column that `data.columns` maps, a short answer, a reply, and a label.
        A reply that the row marks as wrong is ignored. `last_turn` is the reply that ended the row's chat, if any.
        """
        row = self.row
        if row.is_disabled("answer"):
            return RowEnding()
        reply_columns = row.filled(REPLY_KEYS)
        has_reply = last_turn is not None or bool(reply_columns)
        if has_reply and self._consume_rejection():
            last_turn = None
            reply_columns = []

        mapped_columns = [name for name in row.filled(row.mapping) if name in SHORT_ANSWER_KEYS]
        if mapped_columns:
            return self._consume_column(mapped_columns[0])

        ending = self._consume_short_answer() or self._consume_fallback_answer(last_turn, reply_columns)
        # An answer holds no thought and no tool call, so a reply that has one is kept beside it.
        reply = self._consume_structured_reply(last_turn, reply_columns) or ending.reply
        return RowEnding(ending.answer, reply, ending.earlier_turns)

    def _consume_rejection(self) -> bool:
        """Consume a column that labels the row's reply right or wrong, as in KTO's data, and return whether wrong.

        `0` and `1` count as such labels only beside a `completion` column, since elsewhere they may be the answer.
        """
        is_wrong_by_label = {"true": False, "false": True}
        if "completion" in self.row:
            is_wrong_by_label |= {"1": False, "0": True}
        for name in self.row.filled(COLUMN_NAMES["verdict"]):
            label = str(self.row.remaining[name]).lower()
            if label in is_wrong_by_label:
                is_wrong = is_wrong_by_label[label]
                self.row.consume(name, ColumnRole.REJECTION if is_wrong else ColumnRole.OTHER)
                return is_wrong
        return False

    def _consume_short_answer(self) -> RowEnding | None:
        """Consume the row's best column for a short gold answer, or return `None` if it has none.

        `final_answer` and `answer` come first, then verl's `reward_model`, and then the other usual names.
        """
        names = self.row.filled(SHORT_ANSWER_KEYS)
        if names and names[0] in ("final_answer", "answer"):
            return self._consume_column(names[0])
        if ending := self._consume_ground_truth():
            return ending
        return self._consume_column(names[0]) if names else None

    def _consume_ground_truth(self) -> RowEnding | None:
        """Consume verl's `reward_model.ground_truth` as the gold answer, or return `None` if the row has none.

        A mapping without any answer's text is not an answer. It becomes the field `ground_truth`, for reward functions.
        """
        row = self.row
        reward_model = parse_cell(row.remaining.get("reward_model"))
        ground_truth = reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
        if is_blank(ground_truth):
            return None
        if isinstance(ground_truth, dict):
            row.fields.setdefault("ground_truth", ground_truth)

        value = _unwrap_answer(ground_truth)
        if isinstance(value, dict):
            return None
        row.consume("reward_model", ColumnRole.OTHER)
        return RowEnding(GoldAnswer(value, "answer", row.original_name("reward_model")))

    def _consume_fallback_answer(self, last_turn: Turn | None, reply_columns: list[str]) -> RowEnding:
        """Choose the gold answer of a row without a short one: the chat's last turn, a reply column, or a label.

        If the row has both a reply and a `solution`, either may be the worked one, so the shorter is the answer.
        """
        row = self.row
        last_reply = reply_as_answer(last_turn) if last_turn else ""
        if last_reply.strip():
            if self._has_shorter_solution(last_reply):
                return self._consume_column("solution")
            return RowEnding(GoldAnswer(last_reply, "reply", "the reply"))

        if reply_columns:
            ending = self._read_column(reply_columns[0])
            if ending.answer and self._has_shorter_solution(ending.answer.value):
                return self._consume_column("solution")
            row.consume(reply_columns[0], ColumnRole.OTHER)
            return ending

        label_columns = row.filled(("label", "target", "solution"))
        return self._consume_column(label_columns[0]) if label_columns else RowEnding()

    def _has_shorter_solution(self, reply: Any) -> bool:
        """Return whether the row has a `solution` column whose text is shorter than `reply`."""
        if not self.row.filled(["solution"]):
            return False
        return len(str(self.row.remaining["solution"])) < len(str(reply))

    def _consume_structured_reply(self, last_turn: Turn | None, reply_columns: list[str]) -> Turn | None:
        """Return the row's own reply if it has a thought or tool calls, and otherwise `None`.

        The reply is the chat's `last_turn`, or else a reply column of a single turn that did not supply the answer.
        """
        if last_turn is not None:
            return last_turn if has_more_than_text(last_turn) else None
        if not reply_columns or reply_columns[0] not in self.row:  # it has been consumed as the answer
            return None
        try:
            ending = self._read_column(reply_columns[0])
        except UserError:  # it holds something else, and will be reported among the unread columns
            return None
        if ending.reply is None or ending.earlier_turns.turns:
            return None
        self.row.consume(reply_columns[0], ColumnRole.OTHER)
        return ending.reply

    def _consume_column(self, name: str) -> RowEnding:
        """Read the column `name` as the row's gold answer, and mark it as used."""
        ending = self._read_column(name)
        self.row.consume(name, ColumnRole.OTHER)
        return ending

    def _read_column(self, name: str) -> RowEnding:
        """Read the column `name` as the row's gold answer, without consuming it.

        If the column holds a chat, its last turn gives the answer, and its earlier turns continue the prompt.
        """
        cell = self.row.remaining[name]
        column = self.row.original_name(name)
        turns = self._as_turns(cell, name)
        if not is_chat(turns):
            value = _unwrap_answer(self._parse_answer_list(cell, name))
            return RowEnding(GoldAnswer(value, name, column))

        completion = _without_repeated_prompt(read_chat(turns, name), self.prompt)
        if not completion.turns or completion.turns[-1]["role"] != "assistant":
            raise UserError(f"`{column}` should end with the assistant's turn")
        reply = completion.turns.pop()
        answer = GoldAnswer(reply_as_answer(reply), name, column)
        return RowEnding(answer, reply if has_more_than_text(reply) else None, completion)

    def _as_turns(self, cell: Any, name: str) -> Any:
        """Return an answer's cell as a list of messages if it holds a chat, a turn or tool calls, or else unchanged.

        Tool calls in JSON text mostly stay text, since that may be exactly what the model should write.
        """
        parsed_cell = parse_cell(cell)
        value = parsed_cell if name == "answers" else cell  # xLAM's `answers` is the text of a list of calls
        if are_calls(value):
            return [{"role": "assistant", "tool_calls": value}]
        if are_parts_of_a_reply(value):
            return [{"role": "assistant", "content": value}]
        is_turn_as_text = self.is_table and isinstance(parsed_cell, dict) and parsed_cell.get("role") == "assistant"
        if is_turn_as_text or is_chat([cell]):
            return [parsed_cell]
        return parse_chat_cell(cell)

    def _parse_answer_list(self, cell: Any, name: str) -> Any:
        """Return the list of accepted answers that a cell holds as text, or else the cell unchanged.

        Text such as `[1, 2]` may well be a single answer. So it counts as a list only in a column named `answers`, or
        in a table if its items are all strings or all mappings.
        """
        if name in REPLY_KEYS or not isinstance(cell, str) or not cell.lstrip().startswith("["):
            return cell
        items = parse_cell(cell)
        if not isinstance(items, list):
            return cell
        item_types = {type(item) for item in items}
        if name == "answers" or (self.is_table and item_types in ({str}, {dict})):
            return items
        return cell


def _without_repeated_prompt(completion: Chat, prompt: Sequence[Turn]) -> Chat:
    """Return a completion without the opening turns that repeat its prompt, as a `chosen` column often does."""
    if completion.turns[0]["role"] == "assistant":
        return completion
    turns = _after_last_question(completion.turns)
    # A prompt can go on after its last question, with tool calls and their results.
    repeated_turns = _after_last_question(prompt)
    if turns[: len(repeated_turns)] == repeated_turns:
        turns = turns[len(repeated_turns) :]

    # Keep only the media of the turns that are left.
    part_types = []
    for turn in turns:
        if isinstance(turn["content"], list):
            part_types += [part["type"] for part in turn["content"]]
    images = _last_items(completion.images, part_types.count("image"))
    videos = _last_items(completion.videos, part_types.count("video"))
    return Chat(turns, images, videos, unread_keys=completion.unread_keys)


def _after_last_question(turns: Sequence[Turn]) -> list[Turn]:
    """Return the turns that follow the last user or system turn, or all of them if there is none."""
    start = 0
    for index, turn in enumerate(turns):
        if turn["role"] in ("system", "user"):
            start = index + 1
    return list(turns[start:])


def _last_items(items: list[Any], count: int) -> list[Any]:
    """Return the last `count` items, where `count` may be 0."""
    return items[-count:] if count else []


def _unwrap_answer(value: Any) -> Any:
    """Return the accepted answers inside a mapping such as SQuAD's `{"text": [...]}`, or inside a list of mappings.

    Any other value, including a mapping without a known key, is returned unchanged.
    """
    if isinstance(value, list):
        return [_unwrap_answer(item) if isinstance(item, dict) else item for item in value]
    if isinstance(value, dict):
        for key in _INNER_KEYS:
            if isinstance(value.get(key), str | list | int | float):
                return value[key]
    return value
