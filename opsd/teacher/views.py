"""The choice of the teachers that score an example, and of the view that each of them is shown."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

from opsd.config import TeacherSettings
from opsd.errors import UserError, blame, did_you_mean
from opsd.plugins import STUDENT, TEACHER, role_of
from opsd.teacher.context import ContextPlugin
from opsd.teacher.privilege import add_privilege, with_fixed_privilege
from opsd.teacher.shuffling import with_privilege_of
from opsd.types import Example, View


@dataclass(frozen=True)
class TeacherViews:
    """The rules that add the teachers' views to an example.

    Teachers that the run does not use are left out, so that no row is rejected because of their templates.

    Attributes:
        teachers: The settings of every teacher that a row may be shown to, by role.
        contexts: The context plug-ins of the teachers that have one, by role.
        choices: The roles that can be a row's primary teacher, which is the one that the alias `TEACHER` stands for.
            Empty if the run does not use the primary teacher.
        others: The roles of the teachers that are shown every row.
        column: The column that names each row's primary teacher, from `data.teacher_column`.
        requires_column: Whether a row without that column is an error.
    """

    teachers: Mapping[str, TeacherSettings]
    contexts: Mapping[str, ContextPlugin]
    choices: tuple[str, ...]
    others: tuple[str, ...]
    column: str | None = None
    requires_column: bool = True

    def for_held_out(self, with_teacher: bool) -> Self:
        """Return the rules for held-out rows, which get at most their primary teacher, and need not name one."""
        return replace(self, choices=self.choices if with_teacher else (), others=(), requires_column=False)

    def without_row_contexts(self) -> Self:
        """Return a copy without the contexts that run whenever a row is read, since those can be slow on images."""
        return replace(self, contexts=self.after_sampling)

    @property
    def after_sampling(self) -> dict[str, ContextPlugin]:
        """The contexts that take a step's samples, by role. `add` cannot apply them, so the step does that later."""
        return {role: context for role, context in self.contexts.items() if context.reads_samples}

    def add(self, example: Example, donor: Example | None = None, shuffled: Collection[str] = ()) -> Example:
        """Return the example with its primary teacher chosen, and with a view for each of its teachers.

        Args:
            example: An example to which no privilege has been added yet.
            donor: Another example, for the control experiment `shuffle_privilege`.
            shuffled: The roles of the teachers that are shown the donor's privilege instead of the example's.
        """

        def view_for(role: str) -> View:
            context = None if role in self.after_sampling else self.contexts.get(role)
            settings = self.teachers[role]
            if donor is not None and role in shuffled:
                privileged = with_privilege_of(donor, example, settings, role, context)
            else:
                privileged = add_privilege(example, settings, role, context)
            return with_fixed_privilege(privileged.teacher, example.student, settings)

        primary_role = self.primary_teacher_role(example)
        other_views = {role: view_for(role) for role in self.others if role != primary_role}
        primary_view = view_for(primary_role) if primary_role else example.student
        return replace(example, teacher=primary_view, teacher_role=primary_role, others=other_views)

    def roles_with_row_privilege(self, example: Example) -> set[str]:
        """Return the roles of the teachers whose view of an example has privilege that comes from the row.

        A system prompt or a response prefix does not count. It is the same for every row, so no shuffle changes it.
        """
        roles = set()
        for role, view in example.views.items():
            if role == STUDENT:
                continue
            view_without_row_privilege = with_fixed_privilege(example.student, example.student, self.teachers[role])
            if view != view_without_row_privilege:
                roles.add(role)
        return roles

    def primary_teacher_role(self, example: Example) -> str | None:
        """Return the role of an example's primary teacher, or None if it has none.

        Raises:
            UserError: If `data.teacher_column` is set, and the row lacks that column or names an unknown teacher in it.
        """
        if not self.choices:
            return None
        if not self.column:
            return self.choices[0]

        name = example.fields.get(self.column)
        if name is None and not self.requires_column:
            return None
        role_prefix = role_of("")
        roles_by_name = {role.removeprefix(role_prefix): role for role in self.choices}
        with blame(example.origin):
            if name is None:
                hint = did_you_mean(self.column, example.fields)
                raise UserError(f"the row has no `{self.column}`, which data.teacher_column reads.{hint}")
            if str(name) not in roles_by_name:
                known_names = ", ".join(known_name for known_name in roles_by_name if known_name != TEACHER)
                raise UserError(
                    f"`{self.column}` is {name!r:.80}, which is neither `teacher` nor one of: {known_names}"
                )
        return roles_by_name[str(name)]
