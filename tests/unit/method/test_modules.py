"""The trial of objectives that are modules, and of plug-ins that read hidden states or the entropy."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from opsd.data import Source
from opsd.errors import UserError
from opsd.holders import open_student, open_teacher
from opsd.method.loading import load_method
from opsd.plugins import PluginInput, object_contents
from tests.support.files import write_rows
from tests.support.parts import CPU, make_config


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.of_student = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
        self.of_teacher = nn.LazyLinear(4)
        self.scale = nn.Parameter(torch.rand(()))

    def forward(self, batch):
        return self.scale * (self.of_student(batch.student_hidden) - self.of_teacher(batch.teacher_hidden)).sum(-1)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(32))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(32))
        self.register_buffer("first", None)

    def forward(self, batch):
        self.weight.data.mul_(2)
        self.weight.sum().backward()
        self.calls += 1
        self.mean = self.first = batch.student_hidden.detach().mean(0)
        return batch.student_hidden @ self.weight


IMPORTED = Restless()


@pytest.fixture(scope="module")
def method_of(student, teacher, rows):
    opened = open_student(make_config({"student.model": student}))

    def method_of(settings):
        config = make_config({"student.model": student, "teacher.model": teacher, "data.train": rows} | settings)
        sources = [Source(config.data.train[0], "data.train", config.data)]
        return load_method(config, opened, sources, CPU, partial(open_teacher, student=opened, config=config))

    return method_of


def state_of(method):
    (entry,) = method.modules.by_objective.values()
    return entry.module.state_dict()


def test_lazy_layers_get_the_models_own_sizes_and_the_seeds_values(method_of):
    generator = torch.get_rng_state()
    method = method_of({"loss.routing": Lazy})
    assert torch.equal(torch.get_rng_state(), generator)
    state = state_of(method)
    assert (state["of_student.0.weight"].shape, state["of_teacher.weight"].shape) == ((4, 32), (4, 48))
    assert state["of_student.1.num_batches_tracked"] == 0
    assert not state["of_student.1.running_mean"].any()
    (term,) = method.terms.values()
    assert (term.reads, term.reads_logits) == ({PluginInput("hidden states", "teacher")}, False)

    torch.manual_seed(123)
    torch.testing.assert_close(state_of(method_of({"loss.routing": Lazy})), state, rtol=0, atol=0)
    of_other_seed = state_of(method_of({"loss.routing": Lazy, "seed": 5}))
    assert all(not torch.equal(of_other_seed[name], state[name]) for name in ("scale", "of_teacher.weight"))


def test_a_function_gets_the_hidden_size_of_the_teacher_that_its_row_names(method_of, teacher, tmp_path):
    sizes = []

    def objective(batch):
        sizes.extend(states.shape[1] for states in (batch.teacher_hidden, batch.teachers_hidden["reference"]))
        return batch.student_hidden.sum(-1)

    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hm?", "expert": "wide"}])
    settings = {"teacher.model": "self", "teachers.wide.model": teacher, "data.teacher_column": "expert"}
    method = method_of(settings | {"data.train": rows, "loss.routing": objective})
    assert sizes == [48, 32]
    assert "teachers.reference" in method.views.teachers


def test_the_trial_leaves_a_module_as_it_was(method_of):
    module = Restless()
    module.weight.grad = torch.full([32], 3.0)
    before = copy.deepcopy(module.state_dict())
    method = method_of({"loss.routing": module})
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.weight.grad.tolist() == [3] * 32
    assert method.modules.take_gradients() == {}


def test_an_imported_instance_starts_each_run_as_its_file_makes_it(method_of):
    for _ in range(2):
        weight = state_of(method_of({"loss.routing": f"{__name__}:IMPORTED"}))["weight"]
        assert weight.tolist() == [1] * 32
        weight.add_(1)


def test_a_module_is_known_by_its_code_and_settings_and_not_by_its_values():
    module = Lazy()
    assert object_contents(module) == object_contents(Lazy())
    module.threshold = 0.5
    assert object_contents(module) != object_contents(Lazy())
    module = Lazy()
    module.of_student[1].eps = 0.1
    assert object_contents(module) != object_contents(Lazy())


def with_layer_that_is_never_called():
    module = Lazy()
    module.spare = nn.LazyLinear(3)
    return module


class WithPath(Lazy):
    def get_extra_state(self):
        return range(3), CPU, partial(print)


class Narrow(nn.Linear):
    def forward(self, batch):
        return super().forward(batch.teacher_hidden)[:, 0]


def reads_entropy(row, samples):
    return str(samples[0].entropy)


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"loss.routing": with_layer_that_is_never_called()}, "did not call, so `spare.weight` has no shape"),
        ({"loss.routing": WithPath}, "its state_dict should hold only tensors"),
        ({"loss.routing": Narrow(32, 1)}, r"x48 and 32x1\) \(.*test_modules.py, line \d+\)"),
        ({"loss.routing": Lazy, "teacher.url": "http://127.0.0.1:1"}, "hidden states of teacher, but teacher.url"),
        ({"teacher.context": reads_entropy}, "reads the entropy, which exists only once"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(method_of, settings, phrase):
    with pytest.raises(UserError, match=phrase):
        method_of(settings)


def test_the_entropy_is_prepared_only_if_it_is_read(method_of):
    assert not method_of({"loss.token_weights": "position_decay"}).needs_entropy
    method = method_of({"loss.token_weights": "examples.top_entropy:weights"})
    assert method.needs_entropy
    assert not method.logprobs
