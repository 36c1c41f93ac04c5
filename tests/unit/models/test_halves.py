"""Passes through a decoder's compiled halves."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opsd.batching import pack
from opsd.distributed.stores import OffloadedStore, WeightStore
from opsd.models.halves import layer
from opsd.models.halves.passes import Halves
from opsd.models.layers import compiling
from opsd.setup.model_loading import load_models
from opsd.types import Prompt
from tests.support import checkpoints
from tests.support.checks.models.halves import CHECKPOINTING, LORA, SOME_LORA, assert_compiled_passes_match_float64
from tests.support.compiling import count_compilations
from tests.support.files import write_rows_for
from tests.support.parts import CPU, count_calls, make_config, make_models, open_sides

COMPILED = {"train.compile": True}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return checkpoints.text_model(tmp_path_factory.mktemp("qwen3"), model_type="qwen3", layers=3)


def packing(*shapes):
    """Pack a prompt for each shape, which is its length and then those of its completions."""
    samples = []
    for length, *completions in shapes:
        prompt = Prompt(torch.arange(length) * (len(samples) + 1) % 200, images=(), placeholder_ids=())
        samples.append((prompt, [tuple(range(tokens)) for tokens in completions]))
    return pack(samples)


def test_twenty_packings_compile_nothing_new(qwen3, monkeypatch):
    graphs = count_compilations(monkeypatch)
    models = make_models(qwen3, COMPILED | LORA)
    student = models.student.network
    teacher = models.teachers["teacher"].backbone
    assert len(graphs) == 6  # two halves: the student's with and without gradient, and the teacher's
    stock_calls = count_calls(student.decoder.layers[1].self_attn)

    # ZeRO moves the weights into one buffer.
    weights = list(student.parameters())
    flat = torch.cat([torch.zeros(1), *(weight.detach().flatten() for weight in weights)])
    for weight, values in zip(weights, flat[1:].split([weight.numel() for weight in weights]), strict=True):
        weight.data = values.view_as(weight)

    rng = random.Random(0)
    packings = [packing((1, 1)), packing((2, 1)), packing((32, 1)), packing((1, 8)), packing((300, 40, 40))]
    while len(packings) < 20:
        packings.append(packing(*([rng.randint(1, 30) for _ in range(3)] for _ in range(rng.randint(1, 4)))))
    with ThreadPoolExecutor(1) as thread:
        for packed in packings:
            student(packed=packed).sum().backward()
            thread.submit(torch.no_grad()(teacher), packed=packed).result()
            with torch.no_grad():
                student(packed=packed)
    assert len(graphs) == 6 and not student.compiler.has_failed
    assert not stock_calls


def test_a_hybrid_with_images_lora_and_checkpointing_matches_float64(tmp_path, rows, monkeypatch):
    """Dynamo's tracing of each family is left to the nightly tier."""
    monkeypatch.setattr(compiling.Compiler, "compile", lambda _, function: function)
    checkpoint = checkpoints.qwen3_vl(tmp_path, model_type="qwen3_5")
    assert_compiled_passes_match_float64(checkpoint, rows, SOME_LORA | CHECKPOINTING, after_prefill=True)


def test_gradients_match_float64_and_arrive_in_one_order_compiled_or_not(qwen3, tmp_path, monkeypatch):
    """ZeRO-2 reduces them in the order of their arrival, and a compiler may fail on one rank only."""
    count_compilations(monkeypatch)
    student = assert_compiled_passes_match_float64(qwen3, write_rows_for((), tmp_path), CHECKPOINTING)
    arrived = []
    for name, weight in student.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, name=name: arrived.append(name))

    def order(packed):
        arrived.clear()
        student(packed=packed).sum().backward()
        return list(arrived)

    expected = order(packing((9, 4, 3), (5, 2)))
    assert len(expected) == len(list(student.parameters())) and order(packing((1, 1))) == expected
    student.halves = Halves()
    assert order(packing((9, 4))) == expected


def test_without_a_compiler_the_run_goes_on_after_one_warning(qwen3, monkeypatch, caplog):
    count_compilations(monkeypatch, fails_after=0)
    student = make_models(qwen3, COMPILED).student.network
    assert caplog.text.count("unfused (train.compile): No working C compiler") == 1
    assert student.halves == Halves()
    packed = packing((9, 4, 3))
    torch.testing.assert_close(student(packed=packed), make_models(qwen3).student.network(packed=packed))


def test_a_compiled_backward_pass_that_is_wrong_is_not_used(qwen3, monkeypatch, caplog):
    def with_doubled_gradients(_, function):
        def wrong(weights, hidden, *others):
            return function(weights, 2 * hidden - hidden.detach(), *others)

        return wrong

    monkeypatch.setattr(compiling.Compiler, "compile", with_doubled_gradients)
    assert make_models(qwen3, COMPILED).student.network.halves == Halves()
    assert caplog.text.count("the compiled gradient for input is not") == 1


def test_halves_that_are_not_the_models_layers_are_not_used(qwen3, monkeypatch, caplog):
    monkeypatch.setattr(layer, "apply_rotary", lambda states, *_: states)
    assert make_models(qwen3, COMPILED).student.network.halves is None
    assert caplog.text.count("this model's layers gives another query") == 1


def test_a_streamed_teacher_and_a_copy_of_the_model_keep_their_own_layers(qwen3, monkeypatch):
    monkeypatch.setattr(compiling.Compiler, "compile", lambda _, function: function)
    config = make_config({"student.model": qwen3} | COMPILED)
    stores = {"student": WeightStore(CPU), "teacher": OffloadedStore(CPU, [CPU])}
    models = load_models(config, *open_sides(config), stores)
    teacher = models.teachers["teacher"].backbone
    assert teacher.halves is None and models.student.network.halves is not None

    copied = copy.deepcopy(models.exported)
    copied.config._attn_implementation = "sdpa"
    packed = packing((9, 1))
    with torch.no_grad():
        expected = copied.model(packed.ids[None]).last_hidden_state[0, -1:]
        torch.testing.assert_close(teacher(packed=packed), expected)
        torch.testing.assert_close(models.student.network(packed=packed), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "dtype", "settings"),
    [("qwen2", "bfloat16", LORA | CHECKPOINTING), ("qwen3_5_text", "float32", {})],
)
def test_inductors_passes_match_float64(tmp_path, device, model_type, dtype, settings):
    checkpoint = checkpoints.text_model(tmp_path / "model", model_type=model_type)
    rows = write_rows_for((), tmp_path)
    assert_compiled_passes_match_float64(checkpoint, rows, settings | {"student.dtype": dtype}, device)
