"""Builds a run's models inside the test's process, without an engine."""

from contextlib import nullcontext
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opsd.config.loading import build_config
from opsd.data.source import Source
from opsd.distributed import WeightStore
from opsd.holders import open_student, open_teacher
from opsd.models.encoding import encode
from opsd.objectives import Loss, collate, load_terms
from opsd.setup.model_loading import load_models
from opsd.teacher import TeacherInput, score_batches
from opsd.types import FinishReason, Group, Target, Trajectory
from tests.support.spans import make_sample

CPU = torch.device("cpu")


def make_config(settings=None):
    return build_config({}, {"student.model": "unused", "data.train": "unused"} | (settings or {}))


def read_examples(source, **settings):
    """`source` is a path, or a mapping as in `data.train`; `settings` are keys of `data`."""
    given = source if isinstance(source, dict) else str(source)
    data = make_config({"data.train": given} | {f"data.{key}": value for key, value in settings.items()}).data
    opened = Source(data.train[0], "data.train", data)
    return [example for index in range(len(opened)) for example in opened.examples(index)]


def make_models(student, settings=None, device=CPU, teacher_device=CPU):
    config = make_config({"student.model": student} | (settings or {}))
    return load_models(
        config, *open_sides(config), {"student": WeightStore(device), "teacher": WeightStore(teacher_device)}
    )


def open_sides(config):
    student = open_student(config)
    return student, {"teacher": open_teacher("teacher", student, config)}


def student_loss(models, groups, settings=None):
    """One forward over all of `groups`, in which each token has a weight of 1 in every objective of the routing."""
    config = make_config({"rollout.samples_per_prompt": 2} | (settings or {}))
    terms = load_terms(config)

    def weighted(target):
        return replace(target, weights=dict.fromkeys(terms, torch.ones(len(target.sample.ids))))

    batch = [group.with_targets([weighted(target) for target in group.targets]) for group in groups]
    (states,) = score_batches(models.teachers, [batch], lambda *_: ["teacher"], nullcontext)
    packed, targets = collate(batch, terms, states.of)
    return models.student(packed=packed, targets=targets, loss=Loss(terms, config, models.width, 1))


def trajectories_of(completions):
    return [Trajectory.unmasked(tuple(ids), FinishReason.LENGTH) for ids in completions]


def make_group(example, student_prompt, teacher_prompt, completions):
    """Make a group in which all completions follow the same two prompts."""
    targets = []
    for index, trajectory in enumerate(trajectories_of(completions)):
        targets.append(Target(trajectory, make_sample(trajectory.ids, index)))
    indices = range(len(targets))
    prompts = {"student": dict.fromkeys(indices, student_prompt), "teacher": dict.fromkeys(indices, teacher_prompt)}
    return Group(example, prompts, tuple(targets), max(len(student_prompt), len(teacher_prompt)))


def make_groups(models, rows, completions=((5, 6, 7), (8,), (9, 10, 11, 12, 13))):
    groups = []
    for example in read_examples(rows):
        student_prompt = encode(models.student.network.family, example.student)
        teacher_prompt = encode(models.teachers["teacher"].backbone.family, example.teacher)
        groups.append(make_group(example, student_prompt, teacher_prompt, completions))
    return groups


def completion_ids(group):
    return [transcript.ids for transcript in group.completions]


def teacher_prompt_of(group):
    return group.prompts["teacher"][0]


def teacher_inputs(groups):
    return [TeacherInput(teacher_prompt_of(group), group.completions) for group in groups]


def ids_of(groups):
    return [tuple(trajectory.ids for trajectory in group) for group in groups]


def sampled_ids(engine, *arguments):
    """Sample with a rollout engine, and return only the ids of each prompt's trajectories."""
    return ids_of(engine.sample(*arguments))


def count_calls(module):
    """A list that gains each call's positional and keyword arguments."""
    calls = []
    module.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True)
    return calls


class ShapeLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape))
        return result
