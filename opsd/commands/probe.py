"""`opsd probe`: will this teacher help? What a student can gain follows its teacher's lead over it."""

import io
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image

from opsd.atomic_io import replace_text, writing_to
from opsd.batching import pack
from opsd.commands.eval_setup import EvalSetup, eval_setup
from opsd.config import Config
from opsd.data import load_image, load_video
from opsd.distributed import WeightStore
from opsd.errors import UserError, blame
from opsd.evaluation import Side
from opsd.models import encode_views
from opsd.objectives import divergences
from opsd.plugins import STUDENT
from opsd.reporting import describe_accuracy, paired_lead
from opsd.rollout import sample_seed
from opsd.training import Models, load_models, place_teachers
from opsd.types import Example, Group, ImageSource

log = logging.getLogger(__name__)

_KL_EXAMPLES = 32
_ROWS = {
    "student": "Student",
    "teacher": "Teacher",
    "teacher_without_privilege": "Teacher without privilege",
    "teacher_with_shuffled_privilege": "Teacher with shuffled privilege",
    "student_on_blank_image": "Student on a blank image",
}

Scores = Mapping[str, Sequence[float]]


def probe(config: Config) -> None:
    for role in (role for role, settings in config.all_teachers.items() if settings.url):
        raise UserError(f"opsd probe needs the teacher's own weights. Add --{role}.url null.")
    config = _as_plain_distillation(config)
    with eval_setup(config) as setup:
        world = setup.world
        for role in setup.split.views.after_sampling:
            raise UserError(
                f"{role}.context reads the student's graded samples, so its teacher cannot be probed alone."
            )
        if None in setup.split.teacher_roles():
            raise UserError(f"opsd probe needs each row's teacher, and some have no `{config.data.teacher_column}`.")
        stores = {STUDENT: WeightStore(world.device), **place_teachers(config, setup.teachers, world)}
        with world.sync_errors():
            models = load_models(config, setup.student, setup.teachers, stores)
        scores = _scores(setup, models)
        forward, reverse = _starting_kl(setup, models, config)
        log.info(f"\n{f'On {len(setup.split)} examples':<34}Accuracy (95% interval)")
        for key, title in _ROWS.items():
            log.info(f"{title:<34}{describe_accuracy(scores[key]) if key in scores else 'does not apply'}")
        log.info(f"{'Starting KL, in nats a token':<34}forward {forward:.4f}, reverse {reverse:.4f}")
        log.info(f"\nVerdict: {verdict(scores)}")
        result = {key: fmean(own) for key, own in scores.items()}
        result |= {"kl/forward": forward, "kl/reverse": reverse, "examples": len(setup.split)}
        with world.sync_errors(), writing_to(Path(config.output_dir)):
            if world.is_main:
                replace_text(Path(config.output_dir, "probe.json"), json.dumps(result | {"verdict": verdict(scores)}))


def verdict(scores: Scores) -> str:
    def leads(first: str, second: str) -> bool:
        lead, margin = paired_lead(scores[first], scores[second])
        return lead > margin

    lead, margin = paired_lead(scores["teacher"], scores["student"])
    gap = f"{abs(lead) * 100:.0f} points (give or take {margin * 100:.0f})"
    if lead > margin:
        words = f"this teacher should help. It leads the student by {gap}."
        if "teacher_with_shuffled_privilege" in scores and not leads("teacher", "teacher_with_shuffled_privilege"):
            words += " It does about as well with another row's privilege, so the lead is not from the content."
    elif lead < -margin:
        words = f"this teacher is likely to harm. It trails the student by {gap}."
    else:
        words = (
            f"no evidence that this teacher helps. It differs from the student by {gap}. "
            "Try a stronger teacher or privilege, or more examples."
        )
    if "student_on_blank_image" in scores and any(scores["student"]) and not leads("student", "student_on_blank_image"):
        words += " The student does about as well on a blank image, so it is hardly using the picture."
    return words


def _as_plain_distillation(config: Config) -> Config:
    """The probe measures any teacher as it is before step 1. Without held-out rows, the training rows serve."""
    data = config.data
    if not data.eval and not data.eval_fraction:
        data = data.model_copy(update={"eval": tuple(each.model_copy(update={"weight": None}) for each in data.train)})
    unshuffled = {"shuffle_privilege": False}
    teacher = config.teacher.model_copy(update=unshuffled)
    teachers = {name: each.model_copy(update=unshuffled) for name, each in config.teachers.items()}
    scope = config.eval.model_copy(update={"limit": config.eval.limit or 256, "teachers": True})
    return config.with_objective("distil").model_copy(
        update={"data": data, "teacher": teacher, "teachers": teachers, "eval": scope}
    )


def _scores(setup: EvalSetup, models: Models) -> Scores:
    split, evaluator, roles = setup.split, setup.evaluator, setup.split.teacher_roles()

    def score(key: str, side: Side, example_at: Callable[[int], Example]) -> None:
        log.info(f"Scoring: {_ROWS[key].lower()}")
        if key.startswith("student"):
            replies = evaluator.replies(models.rollout_engine, side, example_at, len(split))
        else:
            replies = evaluator.teachers_replies(models.teacher_engines, side, example_at, roles)
        scores[key] = [reply.score for reply in replies]

    scores: dict[str, list[float]] = {}
    score("student", "student", split.at_sharpest)
    score("teacher", "teacher", split.at_sharpest)
    asked = setup.student.family.with_template_kwargs(evaluator.config.eval.chat_template_kwargs).template_kwargs
    if all(
        setup.student.same_weights(each) and asked == each.family.template_kwargs for each in setup.teachers.values()
    ):
        scores["teacher_without_privilege"] = scores["student"]
    else:
        score("teacher_without_privilege", "student", split.at_sharpest)
    if setup.data.privileged and len(split) > 1:
        score("teacher_with_shuffled_privilege", "teacher", split.shuffled(setup.teachers).at_sharpest)
    if any(split[index].student.media for index in range(len(split))):
        score("student_on_blank_image", "student", lambda index: _blanked(split.at_sharpest(index)))
    return scores


def _blanked(example: Example) -> Example:
    """White, and of the same size."""

    def white(like: Image.Image) -> bytes:
        Image.new("1", like.size, 1).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    view = example.student
    with blame(example.origin):
        images = tuple(ImageSource(white(load_image(image))) for image in view.images)
        videos = tuple(replace(video, content=tuple(map(white, load_video(video).frames))) for video in view.videos)
    return replace(example, student=replace(view, images=images, videos=videos))


@torch.no_grad()
def _starting_kl(setup: EvalSetup, models: Models, config: Config) -> tuple[float, float]:
    """Over one sample for each of a few examples, as a training step measures it."""
    student, world, count = models.student.network, setup.world, min(_KL_EXAMPLES, len(setup.split))
    rollout, measured = config.rollout.model_copy(update={"samples_per_prompt": 1}), list[tuple[float, float]]()
    with world.sync_errors():
        for number in world.shard(range(count)):
            example = setup.split.at_sharpest(number * len(setup.split) // count)
            teacher = models.teachers[str(example.teacher_role)]
            with blame(example.origin):
                views = [(student.family, example.student), (teacher.backbone.family, example.teacher)]
                ours, theirs = encode_views(views)
            seed = sample_seed(config.seed, 1, example.id, 0, 0)
            (samples,) = models.rollout_engine.sample([ours], [[seed]], rollout)
            learnt = student(packed=pack([(ours, samples)])), student.head
            taught = teacher.score([Group(example, ours, theirs, samples)]), teacher.head
            measured += divergences(learnt, taught, models.width, config.loss)
            models.release_images()
    forward, reverse = zip(*(token for shard in world.all_gather(measured) for token in shard), strict=True)
    return fmean(forward), fmean(reverse)
