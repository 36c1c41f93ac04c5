"""The profile of a tiny run, in this process."""

import re

import pytest
import torch

from opsd.batching import pack
from opsd.distributed import temporary_world
from opsd.models.layers.attention_kernels import Blockwise, Sequences
from opsd.step import train_step
from opsd.types import Prompt
from scripts.benchmarks.measuring import FlopCount
from scripts.benchmarks.profiling import peaks
from scripts.benchmarks.profiling.costs import Shapes, training_flops
from scripts.benchmarks.profiling.looping_attention import OneAtATime
from scripts.benchmarks.profiling.report import profile
from scripts.benchmarks.profiling.switches import DECODING_SWITCHES, PASS_SWITCHES
from scripts.benchmarks.trainers import open_pipeline
from scripts.benchmarks.workloads import Targets, Workload
from tests.support import checkpoints
from tests.support.compiling import count_compilations
from tests.support.files import write_rows
from tests.support.parts import make_models

UNUSED_ON_A_CPU = ("one attention call", "CUDA graphs")
COMPILED = ("compiled layers", "the compiled step")


def write_alike_prompts(folder, count):
    return write_rows(folder / "rows.jsonl", [{"prompt": f"Answer in a word or two. {n}?"} for n in range(count)])


def profile_of_a_tiny_run(folder, monkeypatch, settings):
    """Each of two micro-batches has three prompts, whose samples are more than a small chunk."""
    monkeypatch.setattr(peaks, "matmul_rate", lambda _: 1e9)
    monkeypatch.setattr(peaks, "read_rate", lambda: 1e9)
    model = checkpoints.text_model(folder / "model", model_type="qwen3", head_dim=16)
    teacher = checkpoints.text_model(folder / "teacher", model_type="qwen3", head_dim=16, seed=1)
    settings = {"loss.chunk_tokens": 512, "train.max_tokens_per_micro_batch": 512, **settings}
    workload = Workload(
        prompts=6,
        samples=12,
        new_tokens=8,
        rows=write_alike_prompts,
        student=model,
        teacher=teacher,
        overrides=settings,
    )
    with temporary_world() as world:
        pipeline = open_pipeline(workload.settings(folder / "run", workload.write_rows(folder)), world)
        output = train_step(pipeline, 1)
        return "\n".join(profile(pipeline, 1, output, Targets(flops_share=0.4, bandwidth_share=0.6)))


def assert_is_a_whole_profile(text, unused_gains):
    for phase in ("teacher", "student", "optimizer", "decoding"):
        assert re.search(rf"^  {phase}: .* ms, busy for \d+% of it, [1-9]", text, re.MULTILINE), text
    assert re.search(r"student's pass: .*% of the .* peak .* The target is 40%", text)
    assert re.search(r"Sampling.*% of the .* bandwidth .* The target is 60%", text)
    for switch in (*DECODING_SWITCHES, *PASS_SWITCHES):
        outcome = "does not apply, since" if switch.name in unused_gains else r"\w+ takes [\d.]+ times as long"
        assert re.search(rf"^  Without {switch.name}(, at half the token budget)?: {outcome}", text, re.MULTILINE), text


def test_the_profile_has_every_phase_and_says_what_each_switch_did(tmp_path, monkeypatch):
    assert_is_a_whole_profile(profile_of_a_tiny_run(tmp_path, monkeypatch, {}), (*UNUSED_ON_A_CPU, *COMPILED))


@pytest.mark.gpu
def test_the_profile_sees_a_gpus_kernels_and_every_gain(tmp_path, device, monkeypatch):
    if device.type == "cpu":
        count_compilations(monkeypatch)
    text = profile_of_a_tiny_run(tmp_path, monkeypatch, {"student.dtype": "bfloat16", "train.compile": True})
    assert_is_a_whole_profile(text, () if device.type == "cuda" else UNUSED_ON_A_CPU)


def test_the_calculated_flops_are_those_that_run(tmp_path):
    model = checkpoints.text_model(tmp_path / "model", model_type="qwen3", hidden=64, layers=3, head_dim=16)
    backbone = make_models(model).student.network
    prompts = [Prompt(torch.arange(length), images=(), placeholder_ids=()) for length in (200, 150)]
    packed = pack([(prompt, [tuple(range(60)), tuple(range(90))]) for prompt in prompts])
    with torch.no_grad(), FlopCount() as forward:
        backbone.head.logits(backbone(packed=packed), len(backbone.head.weight))
    assert training_flops(Shapes.of(backbone), packed) == pytest.approx(3 * forward.total, rel=0.02)


def test_attention_one_sequence_at_a_time_gives_the_same_results():
    sequences = Sequences((3, 1, 4), (5, 2, 4), causal=True)
    generator = torch.Generator().manual_seed(0)
    gradient, query, key, value = (torch.randn(1, 2, tokens, 8, generator=generator) for tokens in (8, 8, 11, 11))
    results = []
    for backend in (Blockwise(), OneAtATime(Blockwise())):
        attended = backend.forward(query, key, value, sequences, 0.3)
        results.append([*attended, *backend.backward(gradient, query, key, value, *attended, sequences, 0.3)])
    torch.testing.assert_close(*results)
