"""The stage that pairs each sample with its teachers' prompts, which gives the `Group`s that are trained on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opsd.alignment import NO_TOKENS
from opsd.config import Config
from opsd.distributed import World
from opsd.episodes import encode_trajectory, with_opening
from opsd.errors import blame
from opsd.method import Method
from opsd.plugins import STUDENT, TEACHER
from opsd.step.context_prompts import prompts_from_context
from opsd.step.loaded_models import Models
from opsd.step.prompt_loader import PromptBatch, encode_example
from opsd.step.prompt_tally import PromptTally, tally_metrics, warn_of_skipped_samples
from opsd.step.samples import StepSamples
from opsd.step.sampling import OpenedPrompts
from opsd.teacher import SpanFinder, cut_to_span
from opsd.types import EncodedExample, Example, Group, Observation, Rollout, Target, Transcript

Spans = Mapping[int, Mapping[str, slice]]  # each sample's `Target.spans`, by `Sample.index`


@dataclass(frozen=True)
class PromptedGroups:
    """This rank's groups, and the results of building all ranks' groups."""

    groups: list[Group]
    # Those of all ranks, updated for the report with the teacher prompts that contexts made from the samples.
    examples: list[Example]
    rollouts: list[Rollout]
    metrics: dict[str, float]
    spans: Spans  # for the samples of all ranks


@dataclass(frozen=True)
class GroupBuilder:
    """The stage of one step that builds its groups."""

    models: Models
    method: Method
    config: Config
    world: World

    def build(
        self, batch: PromptBatch, opened: OpenedPrompts, rollouts: Sequence[Rollout], samples: StepSamples
    ) -> PromptedGroups:
        """Build this rank's groups, in which each sample has a prompt for the student and for each of its teachers.

        Every rank must call this. Prompts that depend only on the row are already encoded in `batch`, and those that
        episodes started from are in `opened`. Only the prompts that depend on the samples are encoded here.
        """
        targets_by_example = samples.targets_by_example()
        tally = PromptTally()
        groups: list[Group] = []
        with self.world.interruptible():
            for index in batch.encoded:
                groups += self._groups_of_example(batch, index, opened, targets_by_example[index], tally)

        total = PromptTally()
        if self.method.views.after_sampling or self._needs_transcripts:  # otherwise there is nothing to count
            for rank_tally in self.world.all_gather_dp(tally):
                total.add(rank_tally)
        warn_of_skipped_samples(total, batch.step, self.config)

        reported_examples = list(batch.examples)
        reported_rollouts = list(rollouts)
        for index, (view, prompt_length) in total.reported_prompts.items():
            reported_examples[index] = replace(reported_examples[index], teacher=view)
            reported_rollouts[index] = replace(reported_rollouts[index], teacher_tokens=prompt_length)
        metrics = tally_metrics(total, self.config)
        return PromptedGroups(groups, reported_examples, reported_rollouts, metrics, total.spans)

    @property
    def _needs_transcripts(self) -> bool:
        """Whether some model's input after the prompt differs from the sampled ids.

        That is so with episodes, with a teacher that scores only a span, and with a teacher that has other token ids.
        """
        has_spans = any(settings.reads_spans for settings in self.method.views.teachers.values())
        has_other_ids = any(not bridge.shares_ids for bridge in self.models.bridges.values())
        return self.config.rollout.has_episodes or has_spans or has_other_ids

    def _groups_of_example(
        self,
        batch: PromptBatch,
        example_index: int,
        opened: OpenedPrompts,
        targets: Sequence[Target],
        tally: PromptTally,
    ) -> Iterator[Group]:
        """Yield an example's group, or one group for each opening if its episodes started differently.

        An opening is the observation that an environment's `reset` adds to the prompt.
        """
        without_opening = batch.encoded[example_index]
        is_off_policy = example_index in batch.off_policy

        context_prompts_by_role = {}
        for role in without_opening.prompts:
            if role in self.method.views.after_sampling:
                context_prompts_by_role[role] = prompts_from_context(
                    self.models, self.method, self.config, batch, example_index, role, targets, tally
                )

        targets_by_opening: dict[Observation | None, list[Target]] = {}
        for target in targets:
            targets_by_opening.setdefault(target.trajectory.opening, []).append(target)

        for opening, group_targets in targets_by_opening.items():
            encoded = opened.get((example_index, opening))
            if encoded is None:
                encoded = self._encode_with_opening(without_opening, opening)

            # All samples share each model's prompt, unless a context has made one for each sample.
            sample_indices = [target.sample.index for target in group_targets]
            prompts = {role: dict.fromkeys(sample_indices, prompt) for role, prompt in encoded.prompts.items()}
            for role, context_prompts in context_prompts_by_role.items():
                prompts[role] = {index: context_prompts[index] for index in sample_indices if index in context_prompts}

            group_targets = [self._with_spans(target, encoded, tally, is_off_policy) for target in group_targets]
            group = Group(encoded.example, prompts, tuple(group_targets), encoded.prompt_tokens)
            if self._needs_transcripts:
                group = self._with_transcripts(group, tally)
            yield group

    def _encode_with_opening(self, encoded: EncodedExample, opening: Observation | None) -> EncodedExample:
        """Encode an example again with an episode's opening added to its prompts, if there is an opening.

        A rank needs this for episodes that another rank of its sequence-parallel group played.
        """
        if not opening:
            return encoded
        return encode_example(self.models.families, with_opening(encoded.example, opening))

    def _with_spans(self, target: Target, encoded: EncodedExample, tally: PromptTally, is_off_policy: bool) -> Target:
        """Return the target with `spans` set: the tokens to score, for each teacher that scores only part of a sample.

        The spans are also recorded in `tally`, with counts of how often each teacher's span was found.
        """
        finder = SpanFinder(self.config.all_teachers, self.models.families[STUDENT])
        spans = finder.find(encoded.prompts, encoded.student, target.sample.ids)
        # A demonstration is counted only if it replaces the samples.
        if is_off_policy or not target.sample.is_reference:
            tally.span_searches.update(spans.keys())
            tally.span_matches.update(role for role, span in spans.items() if span != NO_TOKENS)

        primary_role = encoded.example.teacher_role
        if primary_role in spans:
            spans[TEACHER] = spans[primary_role]
        tally.spans[target.sample.index] = spans
        return replace(target, spans=spans)

    def _with_transcripts(self, group: Group, tally: PromptTally) -> Group:
        """Return the group with `transcripts` set: each sample as each model encodes it.

        A teacher's prompt is removed for a sample that it cannot score, because its span is empty or because prompt and
        transcript exceed its context length. The latter case is counted in `tally`.
        """
        prompts = {role: dict(prompts_by_index) for role, prompts_by_index in group.prompts.items()}
        transcripts: dict[str, dict[int, Transcript]] = {role: {} for role in prompts}
        families = self.models.families
        bridges = self.models.bridges
        for target in group.targets:
            index = target.sample.index
            for role in (STUDENT, *group.teachers_of(target)):
                span = target.spans.get(role)
                if span == NO_TOKENS:
                    del prompts[role][index]
                    continue

                prompt = prompts[role][index]
                assert prompt.view is not None
                trajectory = cut_to_span(target.trajectory, span)
                with blame(f"{prompt.origin}: an observation, as the {role} reads it"):
                    transcript = encode_trajectory(families[role], prompt.view, trajectory, bridges[role])

                if role != STUDENT and len(prompt) + len(transcript) > self.models.context_length(role):
                    del prompts[role][index]
                    tally.transcripts_too_long[role] += 1
                else:
                    transcripts[role][index] = transcript
        return replace(group, prompts=prompts, transcripts=transcripts)
