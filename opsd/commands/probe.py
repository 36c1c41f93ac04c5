"""`opsd probe`: will this teacher help? It measures the teacher's lead over the student, beside controls."""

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
from opsd.commands.probe_verdict import lead_at_cap, shows_answer, verdict
from opsd.config import Config
from opsd.data import load_image, load_video
from opsd.distributed import WeightStore
from opsd.errors import UserError, blame
from opsd.evaluation import Reply, Side, write_predictions
from opsd.models import encode_views
from opsd.objectives import divergences
from opsd.plugins import STUDENT
from opsd.reporting import describe_accuracy
from opsd.rollout import sample_seed
from opsd.setup import load_models, place_teachers
from opsd.step import Models
from opsd.teacher import TeacherInput
from opsd.types import Example, ImageSource

log = logging.getLogger(__name__)

_KL_EXAMPLES = 32
_REPLIES = "probe"  # a folder, with a file for each row of the table
_ROWS = {
    "student": "Student",
    "teacher": "Teacher",
    "teacher_without_privilege": "Teacher without privilege",
    "teacher_with_shuffled_privilege": "Teacher with shuffled privilege",
    "student_on_blank_image": "Student on a blank image",
}


def probe(config: Config) -> None:
    for role in (role for role, settings in config.all_teachers.items() if settings.url):
        raise UserError(f"opsd probe needs the teacher's own weights. Add --{role}.url null.")
    config = _as_plain_distillation(config)
    with eval_setup(config, loads_teachers=True) as setup:
        config = setup.config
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
        replies = _replies(setup, models)
        _report(setup, replies, *_starting_kl(setup, models, config))


def _report(setup: EvalSetup, replies: Mapping[str, Sequence[Reply]], forward: float, reverse: float) -> None:
    split, world, folder = setup.split, setup.world, Path(setup.evaluator.config.output_dir)
    scores = {key: [reply.score for reply in own] for key, own in replies.items()}
    at_cap = {key: [reply.at_cap for reply in own] for key, own in replies.items()}
    answer_shown = [shows_answer(split[index]) for index in range(len(split))]
    words = verdict(scores, at_cap, answer_shown)
    log.info(f"The replies go to {folder / _REPLIES}")
    log.info(f"\n{f'On {len(split)} examples':<34}{'Accuracy (95% interval)':<28}At the cap")
    for key, title in _ROWS.items():
        cells = f"{describe_accuracy(scores[key]):<28}{fmean(at_cap[key]):.0%}" if key in scores else "does not apply"
        log.info(f"{title:<34}{cells}")
    log.info(f"{'Starting KL, in nats a token':<34}forward {forward:.4f}, reverse {reverse:.4f}")
    log.info(f"\nVerdict: {words}")
    result = {key: fmean(own) for key, own in scores.items()}
    result |= {f"at_cap/{key}": fmean(own) for key, own in at_cap.items()}
    result |= {"lead_at_cap": lead_at_cap(scores, at_cap), "answer_shown": fmean(answer_shown)}
    result |= {"kl/forward": forward, "kl/reverse": reverse, "examples": len(split)}
    with world.sync_errors(), writing_to(folder):
        if world.is_main:
            (folder / _REPLIES).mkdir(exist_ok=True)
            for key in _ROWS:
                path = folder / _REPLIES / f"{key}.jsonl"
                path.unlink(missing_ok=True)  # an earlier probe's, which may have had other rows
                if key in replies:
                    write_predictions(path, replies[key], key, len(split.names) > 1, setup.evaluator.config)
            replace_text(folder / "probe.json", json.dumps(result | {"verdict": words}))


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


def _replies(setup: EvalSetup, models: Models) -> Mapping[str, Sequence[Reply]]:
    split, evaluator, roles = setup.split, setup.evaluator, setup.split.teacher_roles()

    def answer(key: str, side: Side, example_at: Callable[[int], Example]) -> None:
        log.info(f"Scoring: {_ROWS[key].lower()}")
        if key.startswith("student"):
            replies[key] = evaluator.replies(models.rollout_engine, side, example_at, len(split))
        else:
            replies[key] = evaluator.teachers_replies(models.teacher_engines, side, example_at, roles)

    replies: dict[str, list[Reply]] = {}
    answer("student", "student", split.at_sharpest)
    answer("teacher", "teacher", split.at_sharpest)
    switches = evaluator.config.eval.chat_template_kwargs
    asked = setup.student.family.with_template_kwargs(switches).template_kwargs
    if all(
        setup.student.same_weights(each) and asked == each.family.template_kwargs for each in setup.teachers.values()
    ):
        replies["teacher_without_privilege"] = replies["student"]
    elif not switches and all(each.teacher == each.student for each in map(split.at_sharpest, range(len(split)))):
        replies["teacher_without_privilege"] = replies["teacher"]
    else:
        answer("teacher_without_privilege", "student", split.at_sharpest)
    if setup.data.privileged and len(split) > 1:
        answer("teacher_with_shuffled_privilege", "teacher", split.shuffled(setup.teachers).at_sharpest)
    if any(split[index].student.media for index in range(len(split))):
        answer("student_on_blank_image", "student", lambda index: _blanked(split.at_sharpest(index)))
    return replies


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
    """Measure the forward and the reverse KL as a training step does, over one sample each of a few examples."""
    student = models.student.network
    world = setup.world
    count = min(_KL_EXAMPLES, len(setup.split))
    rollout = config.rollout.model_copy(update={"samples_per_prompt": 1})
    measured: list[tuple[float, float]] = []
    with world.sync_errors():
        for number in world.shard(range(count)):
            example = setup.split.at_sharpest(number * len(setup.split) // count)
            teacher = models.teachers[str(example.teacher_role)]
            with blame(example.origin):
                views = [(student.family, example.student), (teacher.backbone.family, example.teacher)]
                student_prompt, teacher_prompt = encode_views(views)
            seed = sample_seed(config.seed, 1, example.id, 0, 0)
            ((trajectory,),) = models.rollout_engine.sample([student_prompt], [[seed]], rollout)
            positions = trajectory.loss_positions
            student_hidden = student(packed=pack([(student_prompt, [trajectory.ids])]))[positions]
            teacher_hidden = teacher.score([TeacherInput(teacher_prompt, [trajectory.ids])])[positions]
            measured += divergences(
                (student_hidden, student.head), (teacher_hidden, teacher.head), models.width, config.loss
            )
            models.release_images()
    forward, reverse = zip(*(token for shard in world.all_gather(measured) for token in shard), strict=True)
    return fmean(forward), fmean(reverse)
