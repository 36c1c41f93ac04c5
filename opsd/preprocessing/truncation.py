"""Measurement of an example's prompts in tokens, and their shortening in the ways that `data.overlong` allows."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opsd.config import Config
from opsd.data import count_past_exchanges, without_oldest_exchanges
from opsd.errors import UserError
from opsd.models import PretrainedModel, image_lengths, prompt_length
from opsd.plugins import STUDENT
from opsd.types import Example, ImageSource, VideoSource, View


class Truncation(NamedTuple):
    """How an example is shortened each time that it is read. All zeros leave it as it is."""

    dropped_exchanges: int = 0  # how many of the oldest questions, with their replies, every prompt loses
    student_budget: int = 0  # the most tokens for each of the student's images, or 0 for no limit
    teacher_budget: int = 0  # the same for every teacher


def apply_truncation(example: Example, truncation: Truncation) -> Example:
    """Return an example with its oldest exchanges dropped and its image budgets set, as `truncation` says."""

    def shorten(role: str, view: View) -> View:
        """Return one model's view without its oldest exchanges, and with its image budget."""
        messages = without_oldest_exchanges(view.messages, truncation.dropped_exchanges)
        budget = truncation.student_budget if role == STUDENT else truncation.teacher_budget
        return replace(view, messages=messages, image_budget=budget or None)

    return example.with_views(shorten) if any(truncation) else example


def with_image_budget(example: Example, budget: int | None, config: Config) -> Example:
    """Return an example whose images will be scaled down to at most `budget` tokens each.

    `budget` is one of `data.image_token_budgets`, or `None` to change nothing. A smaller budget that the example
    already has stays, and teachers with `resolution: full` are exempt.
    """
    if budget is None:
        return example

    def cap_budget(role: str, view: View) -> View:
        """Return one model's view with its image budget capped, unless it is a full-resolution teacher."""
        if role != STUDENT and config.all_teachers[role].resolution == "full":
            return view
        return replace(view, image_budget=min(budget, view.image_budget or budget))

    return example.with_views(cap_budget)


@dataclass(frozen=True)
class Truncator:
    """Measures examples' prompts for each model, and finds the least truncation with which they fit.

    A prompt fits if it is within `data.max_prompt_tokens`, and leaves room for a reply in its model's context.

    Attributes:
        models: The student and the teachers, by role.
        max_new_tokens: The room to leave for a reply.
        max_new_tokens_setting: The setting that this number comes from, for error messages.
        size_of: Returns an image's size, or a video's shape.
    """

    models: Mapping[str, PretrainedModel]
    config: Config
    max_new_tokens: int
    max_new_tokens_setting: str
    size_of: Callable[[ImageSource | VideoSource], Any]

    def measure(self, example: Example) -> tuple[Truncation, int, int]:
        """Find the truncation with which all of an example's prompts fit, trying `data.overlong`'s methods in order.

        Returns:
            The truncation, and the resulting lengths of the student's prompt and of the longest teacher's prompt.
            Without a teacher, both lengths are the student's.

        Raises:
            UserError: If a prompt cannot be made to fit, or has media that its model cannot take.
        """
        models = [self.models[role] for role in example.views]  # the student comes first
        for model in models:
            self._require_usable_media(example, model)

        truncation = Truncation()
        for method in self.config.data.overlong:
            if all(self._fits(example, truncation, model) for model in models):
                continue
            if method == "drop_turns":
                truncation = self._drop_turns(example, truncation, models)
            else:
                truncation = self._shrink_images(example, truncation, models)

        shortened = apply_truncation(example, truncation)
        student_length, *teacher_lengths = [self._validated_length(shortened, model) for model in models]
        return truncation, student_length, max(teacher_lengths, default=student_length)

    def _drop_turns(self, example: Example, truncation: Truncation, models: Sequence[PretrainedModel]) -> Truncation:
        """Return `truncation` with the fewest old exchanges dropped that make every prompt fit.

        An exchange is a question with its replies. If no number is enough, all but the last one are dropped.
        """

        def all_fit(dropped_exchanges: int) -> bool:
            """Return whether every model's prompt fits once this many exchanges are dropped."""
            candidate = truncation._replace(dropped_exchanges=dropped_exchanges)
            return all(self._fits(example, candidate, model) for model in models)

        droppable = max(count_past_exchanges(view.messages) for view in example.views.values())
        fewest = bisect_left(range(droppable), True, key=all_fit)
        return truncation._replace(dropped_exchanges=fewest)

    def _shrink_images(self, example: Example, truncation: Truncation, models: Sequence[PretrainedModel]) -> Truncation:
        """Return `truncation` with the largest image budgets that make the prompts fit.

        `models` starts with the student. All teachers share one budget, which is the smallest that any of them needs.
        """
        student_budget, *teacher_budgets = [self._largest_budget(example, truncation, model) for model in models]
        if teacher_budgets:
            teacher_budget = min((budget for budget in teacher_budgets if budget), default=0)
        else:
            teacher_budget = student_budget  # unused, but the fingerprints of stored runs include it
        return truncation._replace(student_budget=student_budget, teacher_budget=teacher_budget)

    def _largest_budget(self, example: Example, truncation: Truncation, model: PretrainedModel) -> int:
        """Return the most tokens for each image with which a model's prompt fits, found by binary search.

        The result is 0 (no limit) if the prompt already fits or has no images, and 1 if no budget is small enough.
        """
        sizes = [self.size_of(image) for image in example.views[model.role].images]
        if not sizes or self._fits(example, truncation, model):
            return 0

        def fits_with(budget: int) -> bool:
            """Return whether the model's prompt fits if each image takes at most `budget` tokens."""
            if model.role == STUDENT:
                return self._fits(example, truncation._replace(student_budget=budget), model)
            return self._fits(example, truncation._replace(teacher_budget=budget), model)

        largest_image = max(image_lengths(model.family, sizes, None))
        budgets = range(largest_image, 0, -1)
        first_fitting = bisect_left(budgets, True, key=fits_with)
        return budgets[min(first_fitting, len(budgets) - 1)]

    def _fits(self, example: Example, truncation: Truncation, model: PretrainedModel) -> bool:
        """Return whether a model's truncated prompt is within `data.max_prompt_tokens`, and leaves room for a reply."""
        limit = model.context_length - self.max_new_tokens
        if self.config.data.max_prompt_tokens:
            limit = min(limit, self.config.data.max_prompt_tokens)
        return self._length(apply_truncation(example, truncation), model) <= limit

    def _length(self, example: Example, model: PretrainedModel) -> int:
        """Return the tokens in a model's prompt, at whichever of `data.image_token_budgets` makes it longest."""
        lengths = []
        for budget in self.config.data.image_token_budgets or [None]:
            view = with_image_budget(example, budget, self.config).views[model.role]
            image_sizes = [self.size_of(image) for image in view.images]
            video_shapes = [self.size_of(video) for video in view.videos]
            lengths.append(prompt_length(model.family, view, image_sizes, video_shapes))
        return max(lengths)

    def _require_usable_media(self, example: Example, model: PretrainedModel) -> None:
        """Raise a `UserError` if a model cannot take its prompt's media, or fit an image into the smallest budget."""
        view = example.views[model.role]
        for kind, media in (("image", view.images), ("video", view.videos)):
            if media and kind not in model.family.modalities:
                advice = f"; a row's `teacher_{kind}s: []` shows it none" if model.role != STUDENT else ""
                raise UserError(
                    f"the {model.role}'s model, of type {model.family.config.model_type}, takes no {kind}s{advice}"
                )

        budgets = self.config.data.image_token_budgets
        if not view.images or not budgets:
            return
        budget = with_image_budget(example, min(budgets), self.config).views[model.role].image_budget
        sizes = [self.size_of(image) for image in view.images]
        needed_tokens = max(image_lengths(model.family, sizes, budget))
        if budget and needed_tokens > budget:
            raise UserError(
                f"an image takes the {model.role} at least {needed_tokens} tokens, "
                f"and data.image_token_budgets has {budget}"
            )

    def _validated_length(self, example: Example, model: PretrainedModel) -> int:
        """Return the number of tokens in a model's prompt, or raise a `UserError` that names the limit it exceeds."""
        data = self.config.data
        length = self._length(example, model)
        qualifier = "at least " if length > model.context_length else ""
        problem = f"the {model.role}'s prompt has {qualifier}{length} tokens"
        if data.overlong:
            advice = "data.overlong cannot shorten it further"
        else:
            advice = "data.overlong can shorten some prompts"

        if data.max_prompt_tokens is not None and length > data.max_prompt_tokens:
            raise UserError(f"{problem}, more than data.max_prompt_tokens ({data.max_prompt_tokens}); {advice}")
        if length + self.max_new_tokens > model.context_length:
            raise UserError(
                f"{problem}; with {self.max_new_tokens_setting} ({self.max_new_tokens}) that is past its model's "
                f"context of {model.context_length}; {advice}"
            )
        return length
