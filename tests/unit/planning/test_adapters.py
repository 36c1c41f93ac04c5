"""A plan counts the weights of models that are adapters as a run holds them."""

import pytest
import torch

from opsd.distributed import WeightStore, single_process_world
from opsd.planning import Workload
from opsd.planning.states import teacher_weight_bytes
from opsd.preprocessing import open_inputs
from opsd.setup import load_models
from opsd.teacher import TeacherPlacement
from tests.support import checkpoints
from tests.support.adapters import write_adapter
from tests.support.parts import CPU, make_config


def storages(module):
    return {weight.data_ptr(): weight.nbytes for weight in module.parameters()}


@pytest.mark.parametrize(
    ("student", "teachers"),
    [
        ("first", ["second", "whole"]),
        ("first", ["self", "second"]),
        ("whole", ["first", "whole"]),
        ("other", ["first", "second"]),
    ],
)
def test_the_planned_weights_are_those_that_are_loaded(tmp_path, student, teachers):
    whole = checkpoints.text_model(tmp_path / "whole", tie_word_embeddings=True)
    names = {
        "self": "self",
        "whole": whole,
        "other": checkpoints.text_model(tmp_path / "other", seed=1, tie_word_embeddings=True),
        "first": write_adapter(whole, tmp_path / "first"),
        "second": write_adapter(whole, tmp_path / "second", seed=1),
    }
    config = make_config(
        {
            "student.model": names[student],
            "teachers": {name: {"model": names[name]} for name in teachers},
            "data.train": [{"prompt": "Why?", "teacher": name} for name in teachers],
            "data.teacher_column": "teacher",
        }
    )
    inputs = open_inputs(config, single_process_world(), tmp_path)
    workload = Workload.of(inputs, config, torch.float32)
    places = dict.fromkeys(inputs.teachers, TeacherPlacement(CPU, "beside the student"))
    stores = dict.fromkeys(["student", *inputs.teachers], WeightStore(CPU))
    models = load_models(config, inputs.student, inputs.teachers, stores)

    of_student = storages(models.student)
    of_teachers = {}
    for teacher in models.teachers.values():
        of_teachers |= storages(teacher.backbone)
    added = sum(size for address, size in of_teachers.items() if address not in of_student)
    assert len(models.teachers) == 2
    assert workload.student.weight_bytes == sum(of_student.values())
    assert workload.student.trained.total == sum(w.numel() for w in models.student.parameters() if w.requires_grad)
    assert teacher_weight_bytes(workload, config, places, CPU, ranks=1)[CPU] == added
