"""The teacher prompts that depend on a step's samples, and so can be made only after sampling and grading.

A teacher context is a plug-in that decides what a teacher is shown, for instance a correct sample of the same group.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from opsd.config import Config
from opsd.data import with_slots
from opsd.episodes import view_with_opening
from opsd.errors import blame
from opsd.method import Method
from opsd.models import Family, encode_views, prompt_length
from opsd.step.loaded_models import Models
from opsd.step.prompt_loader import PromptBatch
from opsd.step.prompt_tally import PromptTally
from opsd.teacher import ContextPlugin
from opsd.types import Example, Prompt, Target, View


def prompts_from_context(
    models: Models,
    method: Method,
    config: Config,
    batch: PromptBatch,
    example_index: int,
    role: str,
    targets: Sequence[Target],
    tally: PromptTally,
) -> dict[int, Prompt]:
    """Call a teacher's context on one example's samples, and return the encoded prompts by `Sample.index`.

    A sample has no entry if the context gives it no prompt, or if prompt and sample exceed the teacher's context
    length. That is not an error, since a resumed run would draw the same samples and fail again. The outcomes are
    counted in `tally`.
    """
    example = batch.encoded[example_index].example
    if example_index not in batch.off_policy:
        # A demonstration gets a teacher only if it replaces the samples.
        targets = [target for target in targets if not target.sample.is_reference]
    if not targets:
        return {}

    method.seed_plugins(batch.step, role, example_index)
    tally.context_requests[role] += len(targets)
    context = method.views.contexts[role]
    views = _call_context(context, example, role, targets)
    with blame(f"{example.origin}: the prompt of the context {context.plugin.name}"):
        given_views = [view for view in views if view is not None]
        prompts_by_view = _encode_distinct_views(models.families[role], given_views, example.origin)

    context_length = models.context_length(role)
    is_reported = role == example.teacher_role and example_index < config.logging.explained_prompts
    prompts = {}
    for target, view in zip(targets, views, strict=True):
        if view is None:
            continue
        prompt = prompts_by_view.get(view)
        if prompt is None or len(prompt) + len(target.trajectory.ids) > context_length:
            tally.context_prompts_too_long[role] += 1
            continue
        prompts[target.sample.index] = prompt
        tally.context_prompts[role] += 1
        if is_reported:
            tally.reported_prompts.setdefault(example_index, (view, len(prompt)))
    return prompts


def _call_context(context: ContextPlugin, example: Example, role: str, targets: Sequence[Target]) -> list[View | None]:
    """Return the view that a context gives the teacher for each target, or None where the teacher should skip it.

    For an episode, the view also gets the observation that the environment's `reset` added to the prompt.
    """
    samples = tuple(target.sample for target in targets)
    context_views = context.views_for_samples(example, example.views[role], samples)
    views: list[View | None] = []
    for target, view in zip(targets, context_views, strict=True):
        if view is None:
            views.append(None)
        else:
            views.append(view_with_opening(view, example, target.trajectory.opening))
    return views


def _encode_distinct_views(family: Family, views: Iterable[View], origin: str) -> dict[View, Prompt]:
    """Encode each distinct view once, skipping any whose text alone exceeds the model's context length.

    Samples with equal views thus share one prompt, which the teacher computes once. Overlong views must be skipped
    before encoding: feedback can be of any size, and a tokenizer aborts the process when it runs out of memory.
    """
    distinct_views = dict.fromkeys(views)
    fitting_views = [view for view in distinct_views if _count_text_tokens(family, view) <= family.context_length]
    prompts = encode_views([(family, view) for view in fitting_views])
    return {view: replace(prompt, origin=origin) for view, prompt in zip(fitting_views, prompts, strict=True)}


def _count_text_tokens(family: Family, view: View) -> int:
    """Return the length in tokens of a view's prompt without its images and videos."""
    without_media = replace(view, messages=with_slots(view.messages, images=0, videos=0))
    return prompt_length(family, without_media, sizes=())
