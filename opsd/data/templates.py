"""The Jinja templates that build the student's and the teacher's question from a row's columns."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from opsd.data.messages import last_question_index, split_at_markers, text_with_slots, with_question
from opsd.data.names import plain_name
from opsd.errors import UserError
from opsd.types import ColumnRole, Message

_ENVIRONMENT = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)


class Template:
    """A compiled prompt template, such as `data.prompt_template` or `teacher.prompt_template`.

    Attributes:
        variables: The names of the columns that the template uses.
    """

    def __init__(self, source: str, setting: str) -> None:
        """Compile the Jinja text `source`. Its errors are raised as `UserError`s that name `setting`."""
        self._setting = setting
        try:
            tree = _ENVIRONMENT.parse(source)
            self.variables = meta.find_undeclared_variables(tree) | _subscripted_columns(tree)
            self._template = _ENVIRONMENT.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{setting}, line {error.lineno}: {error.message}") from None

    def uses_column(self, column: str) -> bool:
        """Return whether the template uses `column`, in any spelling."""
        return any(plain_name(variable) == plain_name(column) for variable in self.variables)

    def render_question(
        self, messages: Sequence[Message], fields: Mapping[str, Any], question: Message, roles: Mapping[str, ColumnRole]
    ) -> tuple[Message, ...]:
        """Render the template for one row, and return `messages` with the result as the text of the last user turn.

        Args:
            fields: The row's columns. Each is a variable, under its own name and in snake case, and an item of `row`.
            question: The message whose text is the variable `prompt`.
            roles: What each column was used for, which shows the column that the question came from.

        Raises:
            UserError: If rendering fails, or gives a blank text.
        """
        values = {plain_name(key): value for key, value in fields.items()} | dict(fields)

        # In the column that the question came from, markers such as `<image>` are the question's media, and not text.
        prompt_columns = {column for column, role in roles.items() if role == ColumnRole.PROMPT}
        prompt_columns |= {plain_name(column) for column in prompt_columns}
        for column in prompt_columns:
            value = values.get(column)
            if question.slots and isinstance(value, str) and value not in question.text:
                values[column] = text_with_slots(split_at_markers(value))

        try:
            text = self._template.render({"row": values, **values, "prompt": text_with_slots(question.parts)})
        except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise UserError(f"{self._setting} fails: {error} (the row's fields: {', '.join(fields)})") from None
        if not text.strip():
            raise UserError(f"{self._setting} gives an empty prompt")
        return with_question(messages, text)


@cache
def compile_template(source: str, setting: str) -> Template:
    """Compile the Jinja text `source` as a prompt template, with caching. `setting` names it in errors."""
    return Template(source, setting)


def last_user_turn(messages: Sequence[Message]) -> Message:
    """Return the last user turn of a prompt."""
    return messages[last_question_index(messages)]


def _subscripted_columns(tree: nodes.Template) -> set[str]:
    """Return the columns that a template accesses as `row["Price ($)"]`, whose names no variable could have."""
    columns = set()
    for subscript in tree.find_all(nodes.Getitem):
        if subscript.node == nodes.Name("row", "load") and isinstance(subscript.arg, nodes.Const):
            columns.add(str(subscript.arg.value))
    return columns
