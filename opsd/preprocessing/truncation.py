"""Measures an example for each model, and shortens it in the ways that `data.overlong` allows."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opsd.config import Config
from opsd.data import count_past_exchanges, without_oldest_exchanges
from opsd.errors import UserError
from opsd.models import PretrainedModel, image_lengths, prompt_length
from opsd.plugins import STUDENT
from opsd.types import Example, ImageSource, Size, VideoShape, VideoSource, View


class Truncation(NamedTuple):
    """What is done to an example each time it is read."""

    dropped: int = 0  # exchanges, from every prompt
    student_budget: int = 0  # tokens for each image; 0 leaves them as they are
    teacher_budget: int = 0


def truncated(example: Example, cut: Truncation) -> Example:
    def shortened(role: str, view: View) -> View:
        budget = cut.student_budget if role == STUDENT else cut.teacher_budget
        return replace(view, messages=without_oldest_exchanges(view.messages, cut.dropped), image_budget=budget or None)

    return example.with_views(shortened) if any(cut) else example


def at_resolution(example: Example, budget: int | None, config: Config) -> Example:
    """`budget` is one of `data.image_token_budgets`."""
    if budget is None:
        return example

    def capped(role: str, view: View) -> View:
        if role != STUDENT and config.all_teachers[role].resolution == "full":
            return view
        return replace(view, image_budget=min(budget, view.image_budget or budget))

    return example.with_views(capped)


@dataclass(frozen=True)
class Truncator:
    sides: Mapping[str, PretrainedModel]  # by role
    config: Config
    new_tokens: tuple[str, int]  # the setting that bounds a reply, and its value
    size_of: Callable[[ImageSource | VideoSource], Any]  # an image's size, or a video's shape

    def measure(self, example: Example) -> tuple[Truncation, int, int]:
        """Returns the student's and the longest teacher's length too, at the largest image budget.

        The remedies are tried in their order.
        """
        sides = [self.sides[role] for role in example.views]
        for side in sides:
            self._require_usable_media(example, side)
        cut = Truncation()
        for remedy in self.config.data.overlong:
            if not all(self._fits(example, cut, side) for side in sides):
                cut = (self._drop_turns if remedy == "drop_turns" else self._shrink_images)(example, cut, sides)
        student, *teachers = (self._checked_length(truncated(example, cut), side) for side in sides)
        return cut, student, max(teachers, default=student)

    def _drop_turns(self, example: Example, cut: Truncation, sides: Sequence[PretrainedModel]) -> Truncation:
        def all_fit(dropped: int) -> bool:
            return all(self._fits(example, cut._replace(dropped=dropped), side) for side in sides)

        most = max(count_past_exchanges(view.messages) for view in example.views.values())
        return cut._replace(dropped=bisect_left(range(most), True, key=all_fit))

    def _shrink_images(self, example: Example, cut: Truncation, sides: Sequence[PretrainedModel]) -> Truncation:
        student, *teachers = (self._largest_budget(example, cut, side) for side in sides)
        # Without a teacher it repeats the student's, as the fingerprints of stored runs have it.
        teacher = min(filter(None, teachers), default=0) if teachers else student
        return cut._replace(student_budget=student, teacher_budget=teacher)

    def _largest_budget(self, example: Example, cut: Truncation, side: PretrainedModel) -> int:
        sizes = list(map(self.size_of, example.views[side.role].images))
        if not sizes or self._fits(example, cut, side):
            return 0
        budgets = range(max(image_lengths(side.family, sizes, None)), 0, -1)
        field = "student_budget" if side.role == STUDENT else "teacher_budget"
        first = bisect_left(budgets, True, key=lambda each: self._fits(example, cut._replace(**{field: each}), side))
        return budgets[min(first, len(budgets) - 1)]

    def _fits(self, example: Example, cut: Truncation, side: PretrainedModel) -> bool:
        room = side.context_length - self.new_tokens[1]
        return self._length(truncated(example, cut), side) <= min(room, self.config.data.max_prompt_tokens or room)

    def _length(self, example: Example, side: PretrainedModel) -> int:
        budgets = self.config.data.image_token_budgets or [None]
        views = (at_resolution(example, budget, self.config).views[side.role] for budget in budgets)
        return max(prompt_length(side.family, view, *self._sizes(view)) for view in views)

    def _sizes(self, view: View) -> tuple[list[Size], list[VideoShape]]:
        return list(map(self.size_of, view.images)), list(map(self.size_of, view.videos))

    def _require_usable_media(self, example: Example, side: PretrainedModel) -> None:
        view = example.views[side.role]
        for kind, media in (("image", view.images), ("video", view.videos)):
            if media and kind not in side.family.takes:
                advice = f"; a row's `teacher_{kind}s: []` shows it none" if side.role != STUDENT else ""
                raise UserError(
                    f"the {side.role}'s model, of type {side.family.config.model_type}, takes no {kind}s{advice}"
                )
        if view.images and (budgets := self.config.data.image_token_budgets):
            budget = at_resolution(example, min(budgets), self.config).views[side.role].image_budget
            least = max(image_lengths(side.family, list(map(self.size_of, view.images)), budget))
            if budget and least > budget:
                raise UserError(
                    f"an image takes the {side.role} at least {least} tokens, and data.image_token_budgets has {budget}"
                )

    def _checked_length(self, example: Example, side: PretrainedModel) -> int:
        length, data = self._length(example, side), self.config.data
        found = f"the {side.role}'s prompt has {'at least ' if length > side.context_length else ''}{length} tokens"
        advice = (
            "data.overlong cannot shorten it further" if data.overlong else "data.overlong can shorten some prompts"
        )
        cap, (setting, new_tokens) = data.max_prompt_tokens, self.new_tokens
        if cap is not None and length > cap:
            raise UserError(f"{found}, more than data.max_prompt_tokens ({cap}); {advice}")
        if length + new_tokens > side.context_length:
            raise UserError(
                f"{found}; with {setting} ({new_tokens}) that is past its model's context "
                f"of {side.context_length}; {advice}"
            )
        return length
