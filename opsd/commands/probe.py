"""`opsd probe`: a measurement, before any training, of whether a teacher will help.

It compares the teacher with the student, and with three controls that could explain a lead. Two of them concern the
teacher's privilege, which is whatever its prompt has beyond the student's: one removes it, and one takes it from
another row. The third shows the student a blank image.
"""

import io
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image

from opsd.alignment import NO_TOKENS
from opsd.atomic_io import explaining_write_errors, replace_text
from opsd.batching import pack
from opsd.commands.eval_setup import EvalSetup, eval_setup, limit_examples, with_one_objective
from opsd.commands.probe_divergences import describe_divergence, divergence_verdict, mean_and_margin, measure_controls
from opsd.commands.probe_verdict import lead_at_cap, shows_answer, verdict
from opsd.config import Config, RolloutSettings
from opsd.data import load_image, load_video
from opsd.distributed import join_world, leave_world
from opsd.episodes import begin_episodes, encode_trajectory, finish_episodes, with_opening
from opsd.errors import UserError, blame
from opsd.evaluation import GradedReply, PromptSide, scores_of, write_predictions
from opsd.models import encode, encode_views
from opsd.objectives import forward_and_reverse_kl
from opsd.reporting import describe_accuracy
from opsd.rollout import sample_seed
from opsd.step import Models
from opsd.teacher import SpanFinder, TeacherInput, cut_to_span, masked_to_span
from opsd.types import Example, ImageSource, Observation, Prompt, Trajectory

log = logging.getLogger(__name__)

_KL_EXAMPLES = 32
_REPLIES_FOLDER = "probe"  # it gets one file for each condition
# The title of each condition that the probe measures, in the order of the printed table.
_CONDITIONS = {
    "student": "Student",
    "teacher": "Teacher",
    "teacher_without_privilege": "Teacher without privilege",
    "teacher_with_shuffled_privilege": "Teacher with shuffled privilege",
    "student_on_blank_image": "Student on a blank image",
}


def probe(config: Config) -> None:
    """Compare the teacher with the student and the controls on the held-out rows, and print a verdict.

    Rows that have gold answers are compared by accuracy. If none has, the comparison is by divergence.
    """
    for role, settings in config.all_teachers.items():
        if settings.url:
            raise UserError(f"opsd probe needs the teacher's own weights. Add --{role}.url null.")
    config = _as_plain_distillation(config)
    with eval_setup(config, join_world(), loads_all_teachers=True) as setup:
        held_out = setup.data.held_out
        has_answer = held_out.entries["answered"]  # [examples]
        if has_answer.any() and not has_answer.all():
            log.info("The probe takes only the examples that have answers, since they tell more.")
            setup = replace(setup, split=limit_examples(held_out.where(has_answer)))
        for role in setup.split.views.after_sampling:
            raise UserError(
                f"{role}.context reads the student's graded samples, so its teacher cannot be probed alone."
            )
        if None in setup.split.teacher_roles():
            raise UserError(f"opsd probe needs each row's teacher, and some have no `{config.data.teacher_column}`.")

        models = setup.load_models()
        forward_kl, reverse_kl = _starting_kl(setup, models, setup.config)
        if has_answer.any():
            findings = _compare_by_accuracy(setup, models)
        else:
            findings = _compare_by_divergence(setup, models, max(forward_kl, reverse_kl))
        _report(setup, findings, forward_kl, reverse_kl)
    leave_world()


@dataclass(frozen=True)
class _Findings:
    """The probe's results, ready to be printed and saved."""

    replies: Mapping[str, Sequence[GradedReply]]  # by condition, for those under which replies were generated
    heading: str  # of the table's column of results
    cells: Mapping[str, str]  # that column's text, by condition
    figures: Mapping[str, float | None]  # for probe.json
    verdict: str


def _compare_by_accuracy(setup: EvalSetup, models: Models) -> _Findings:
    """Generate and grade replies under each condition that applies, and judge the teacher by their accuracies."""
    split = setup.split
    replies = _replies_by_condition(setup, models)
    scores = {}
    at_cap = {}
    for condition, condition_replies in replies.items():
        scores[condition] = scores_of(condition_replies)
        at_cap[condition] = [reply.at_cap for reply in condition_replies]
    answer_shown = [shows_answer(split[index]) for index in range(len(split))]

    figures = {condition: fmean(values) for condition, values in scores.items()}
    figures["lead_at_cap"] = lead_at_cap(scores, at_cap)
    figures["answer_shown"] = fmean(answer_shown)
    cells = {condition: describe_accuracy(values) for condition, values in scores.items()}
    return _Findings(replies, "Accuracy (95% interval)", cells, figures, verdict(scores, at_cap, answer_shown))


def _compare_by_divergence(setup: EvalSetup, models: Models, starting_kl: float) -> _Findings:
    """Judge the teacher without gold answers, by each condition's divergence from the student on its replies.

    The teacher also generates replies, only so that the user can read them.
    """
    split = setup.split
    evaluator = setup.evaluator
    log.info("Scoring: student")
    student_replies = evaluator.replies(models.rollout_engine, "student", split.at_largest_image_budget, len(split))
    meter = models.divergence_meter(setup.teachers, setup.config, setup.world)
    student_replies = meter.with_divergences(student_replies, split.at_largest_image_budget)

    log.info("Scoring: teacher")
    roles = split.teacher_roles()
    teacher_replies = evaluator.teachers_replies(
        models.teacher_engines, "teacher", split.at_largest_image_budget, roles
    )

    controls = measure_controls(setup, models, student_replies, _with_blank_media)
    figures: dict[str, float | None] = {}
    for condition, sums in controls.items():
        mean, margin = mean_and_margin(sums)
        figures[f"divergence/{condition}"] = mean
        figures[f"divergence_margin/{condition}"] = margin
    return _Findings(
        replies={"student": student_replies, "teacher": teacher_replies},
        heading="Divergence from the student",
        cells={"student": ""} | {condition: describe_divergence(sums) for condition, sums in controls.items()},
        figures=figures,
        verdict=divergence_verdict(controls, starting_kl),
    )


def _report(setup: EvalSetup, findings: _Findings, forward_kl: float, reverse_kl: float) -> None:
    """Print the probe's table and verdict, and write probe.json and each condition's replies to the run folder."""
    split = setup.split
    folder = Path(setup.config.output_dir)
    at_cap = {condition: fmean(reply.at_cap for reply in replies) for condition, replies in findings.replies.items()}
    log.info(f"The replies go to {folder / _REPLIES_FOLDER}")
    corner = f"On {len(split)} examples"
    log.info(f"\n{corner:<34}{findings.heading:<32}At the cap")
    for condition, title in _CONDITIONS.items():
        cap_cell = f"{at_cap[condition]:.0%}" if condition in at_cap else ""
        result_cell = findings.cells.get(condition, "does not apply")
        log.info(f"{title:<34}{result_cell:<32}{cap_cell}".rstrip())
    log.info(f"{'Starting KL, in nats a token':<34}forward {forward_kl:.4f}, reverse {reverse_kl:.4f}")
    log.info(f"\nVerdict: {findings.verdict}")

    result = {
        **findings.figures,
        **{f"at_cap/{condition}": share for condition, share in at_cap.items()},
        "kl/forward": forward_kl,
        "kl/reverse": reverse_kl,
        "examples": len(split),
        "verdict": findings.verdict,
    }
    with setup.world.sync_errors(), explaining_write_errors(folder):
        if setup.world.is_main:
            (folder / _REPLIES_FOLDER).mkdir(exist_ok=True)
            for condition in _CONDITIONS:
                path = folder / _REPLIES_FOLDER / f"{condition}.jsonl"
                path.unlink(missing_ok=True)  # an earlier probe's, which may have had other conditions
                if condition in findings.replies:
                    write_predictions(path, findings.replies[condition], condition, len(split.names) > 1, setup.config)
            replace_text(folder / "probe.json", json.dumps(result))


def _as_plain_distillation(config: Config) -> Config:
    """Return the config that the probe runs under: plain distillation, from teachers with unshuffled privilege.

    That measures any teacher as it is before step 1. If no rows are held out, the training rows are used.
    """
    data = config.data
    if not data.eval and not data.eval_fraction:
        unweighted_sources = tuple(source.model_copy(update={"weight": None}) for source in data.train)
        data = data.model_copy(update={"eval": unweighted_sources})
    unshuffled = {"shuffle_privilege": False}
    teacher = config.teacher.model_copy(update=unshuffled)
    teachers = {name: settings.model_copy(update=unshuffled) for name, settings in config.teachers.items()}
    eval_settings = config.eval.model_copy(
        update={"limit": config.eval.limit or 256, "teachers": True, "divergence": "auto", "retain": (), "samples": 0}
    )
    distillation = with_one_objective(config, "distil")
    changes = {"data": data, "teacher": teacher, "teachers": teachers, "eval": eval_settings}
    return distillation.model_copy(update=changes)


def _replies_by_condition(setup: EvalSetup, models: Models) -> Mapping[str, Sequence[GradedReply]]:
    """Generate graded replies for the student, the teacher and each control that applies, by key of `_CONDITIONS`."""
    split = setup.split
    evaluator = setup.evaluator
    roles = split.teacher_roles()
    indices = range(len(split))
    replies: dict[str, list[GradedReply]] = {}

    def generate(condition: str, side: PromptSide, example_at: Callable[[int], Example]) -> None:
        """Store in `replies` what the condition's model answers when it is shown the prompts of `side`."""
        log.info(f"Scoring: {_CONDITIONS[condition].lower()}")
        if condition.startswith("student"):
            replies[condition] = evaluator.replies(models.rollout_engine, side, example_at, len(split))
        else:
            replies[condition] = evaluator.teachers_replies(models.teacher_engines, side, example_at, roles)

    def blank_example_at(index: int) -> Example:
        """Return an example in which the student sees only white images and video frames."""
        return _with_blank_media(split.at_largest_image_budget(index))

    generate("student", "student", split.at_largest_image_budget)
    generate("teacher", "teacher", split.at_largest_image_budget)

    # The teacher without privilege may equal the student, or the teacher as it is. Those replies are then reused.
    eval_template_kwargs = evaluator.config.eval.chat_template_kwargs
    student_template_kwargs = setup.student.family.with_template_kwargs(eval_template_kwargs).template_kwargs
    teachers_are_the_student = all(
        setup.student.same_weights(teacher) and student_template_kwargs == teacher.family.template_kwargs
        for teacher in setup.teachers.values()
    )
    examples = (split.at_largest_image_budget(index) for index in indices)
    if teachers_are_the_student:
        replies["teacher_without_privilege"] = replies["student"]
    elif not eval_template_kwargs and all(example.teacher == example.student for example in examples):
        replies["teacher_without_privilege"] = replies["teacher"]
    else:
        generate("teacher_without_privilege", "student", split.at_largest_image_budget)

    if setup.data.lendable and len(split) > 1:
        shuffled_split = split.with_shuffled_privilege(setup.teachers)
        generate("teacher_with_shuffled_privilege", "teacher", shuffled_split.at_largest_image_budget)
    if any(split[index].student.media for index in indices):
        generate("student_on_blank_image", "student", blank_example_at)
    return replies


def _with_blank_media(example: Example) -> Example:
    """Return the example with each of the student's images and video frames replaced by a white one of its size."""
    view = example.student
    with blame(example.origin):
        images = tuple(ImageSource(_white_png_like(load_image(image))) for image in view.images)
        videos = []
        for video in view.videos:
            white_frames = tuple(_white_png_like(frame) for frame in load_video(video).frames)
            videos.append(replace(video, content=white_frames))
    return replace(example, student=replace(view, images=images, videos=tuple(videos)))


def _white_png_like(image: Image.Image) -> bytes:
    """Return a PNG file of a white image with the size of `image`."""
    file = io.BytesIO()
    Image.new("1", image.size, 1).save(file, "PNG")
    return file.getvalue()


@torch.no_grad()
def _starting_kl(setup: EvalSetup, models: Models, config: Config) -> tuple[float, float]:
    """Return the mean forward and reverse KL per token between teacher and student, as step 1 would measure them.

    It takes one sample each of a few evenly spaced examples. Every rank must call it, and gets the same result.
    """
    world = setup.world
    count = min(_KL_EXAMPLES, len(setup.split))
    rollout = config.rollout.model_copy(update={"samples_per_prompt": 1})
    spans = SpanFinder(config.all_teachers, models.student.network.family)
    local_kls: list[tuple[float, float]] = []
    with world.sync_errors():
        for number in world.shard(range(count)):
            example = setup.split.at_largest_image_budget(number * len(setup.split) // count)
            trajectory = _one_sample(setup, models, example, rollout)
            local_kls += _token_kls(models, with_opening(example, trajectory.opening), trajectory, spans, config)

    token_kls = [kls for rank_kls in world.all_gather(local_kls) for kls in rank_kls]
    if not token_kls:
        if any(config.all_teachers[role].reads_spans for role in models.teachers):
            raise UserError(f"None of {count} sample(s) has its teacher's span, within that teacher's context.")
        raise UserError("Every sample is past its teacher's context, as that reads it. Lower rollout.max_new_tokens.")
    forward_kls, reverse_kls = zip(*token_kls, strict=True)
    return fmean(forward_kls), fmean(reverse_kls)


def _token_kls(
    models: Models, example: Example, trajectory: Trajectory, spans: SpanFinder, config: Config
) -> list[tuple[float, float]]:
    """Return the forward and reverse KL between the example's teacher and the student, at each sampled token.

    The list is empty if a training step would not score the sample either: if it lacks the span that its teacher is
    limited to, or does not fit that teacher's context.
    """
    student = models.student.network
    role = str(example.teacher_role)
    teacher = models.teachers[role]
    teacher_family = teacher.backbone.family
    views = [(student.family, example.student), (teacher_family, example.teacher)]
    with blame(example.origin):
        student_prompt, teacher_prompt = encode_views(views)
        span = spans.find([role], student_prompt, trajectory.loss_ids).get(role)
        if span == NO_TOKENS:
            return []
        student_transcript = masked_to_span(encode_trajectory(student.family, example.student, trajectory), span)
        trajectory = cut_to_span(trajectory, span)
        teacher_transcript = encode_trajectory(teacher_family, example.teacher, trajectory, teacher.bridge)
    if len(teacher_prompt) + len(teacher_transcript) > teacher_family.context_length:
        return []

    student_hidden = student(packed=pack([(student_prompt, [student_transcript])]))
    student_hidden = student_transcript.at_loss_ids(student_hidden)  # [tokens, hidden]
    teacher_hidden = teacher.score([TeacherInput(teacher_prompt, [teacher_transcript])])
    teacher_hidden = teacher_transcript.at_loss_ids(teacher_hidden)  # [tokens, teacher_hidden]
    scores = teacher.join_scores([teacher_hidden], [teacher_transcript])
    ids = torch.tensor(trajectory.loss_ids)  # [tokens]
    token_kls = list(forward_and_reverse_kl(student_hidden, student.head, scores, ids, models.width, config.loss))
    models.release_images()
    return token_kls


def _one_sample(setup: EvalSetup, models: Models, example: Example, rollout: RolloutSettings) -> Trajectory:
    """Sample one completion or episode from the student, with the seed of the example's first sample in step 1."""
    engine = models.rollout_engine
    family = engine.backbone.family
    seeds = [[sample_seed(setup.config.seed, 1, example.id, 0, 0)]]

    def prompt_for(_: int, opening: Observation | None) -> Prompt:
        """Encode the student's prompt, with what an environment's `reset` has added to it."""
        with blame(example.origin):
            prompt = encode(family, with_opening(example, opening).student)
            return replace(prompt, origin=example.origin)

    environments = setup.evaluator.environments
    if environments is None:
        return engine.sample([prompt_for(0, None)], seeds, rollout)[0][0]
    groups = begin_episodes(environments, family, [example], seeds, prompt_for, rollout)
    engine.play(groups[0], rollout)
    return finish_episodes(groups)[0][0]
