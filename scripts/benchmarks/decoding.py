"""The native engine's sampling beside vLLM's: the same weights and prompts, one after the other on the same device."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from opsd.config import RolloutSettings, build_config
from opsd.distributed import WeightStore
from opsd.holders import open_student
from opsd.models import encode
from opsd.plugins import STUDENT
from opsd.rollout import RolloutEngine, VllmEngine
from opsd.setup import load_models
from opsd.vllm import Server
from scripts.benchmarks.measuring import DEVICE, now
from scripts.benchmarks.trainers import open_pipeline
from scripts.benchmarks.workloads import WARM_UP_STEPS, Job, Workload
from tests.support import vllm_server
from tests.support.files import REPOSITORY
from tests.support.parts import read_examples


def compare_with_vllm(job: Job) -> Iterator[str]:
    workload = job.workload
    rows = workload.rows(job.folder, (WARM_UP_STEPS + workload.steps) * workload.prompts)
    native_rate = job.apart(_native_rate, workload, job.folder / "opsd", rows)
    yield f"opsd: {native_rate:,.0f} tokens a second"
    if DEVICE.type == "cuda":
        venv = Path(os.environ.get("OPSD_VLLM_VENV", REPOSITORY / ".venv-vllm"))
        arguments = ["--dtype", workload.dtype, "--max-model-len", str(workload.new_tokens + 256)]
        environment = {}
    else:
        venv = vllm_server.VENV
        arguments = vllm_server.ARGUMENTS
        environment = vllm_server.ENVIRONMENT
    if not (venv / "bin/vllm").exists():
        yield f"vLLM was not run, since {venv} does not have it."
        return
    with vllm_server.vllm_server(workload.student, job.folder / "vllm.log", arguments, environment) as url:
        vllm_rate = job.apart(_served_rate, workload, rows, url)
    yield f"vLLM: {vllm_rate:,.0f} tokens a second"
    yield f"opsd takes {vllm_rate / native_rate:.2f} times as long for a token."


def _native_rate(workload: Workload, folder: Path, rows: str) -> float:
    """Time the engine of a training run, which has the planner's cache."""
    pipeline = open_pipeline(workload.settings(folder, rows))
    return _tokens_a_second(pipeline.models.rollout_engine, pipeline.config.rollout, workload, rows)


def _served_rate(workload: Workload, rows: str, url: str) -> float:
    config = build_config({}, workload.settings(Path("unused"), rows))
    student = open_student(config)
    models = load_models(config, student, {}, {STUDENT: WeightStore(torch.device("cpu"))}, trains=False)
    server = Server(url, workload.student, config.rollout)
    engine = VllmEngine([server], models.rollout_engine, models.vocabulary, student.head_width)
    engine.version = "initial"
    server.begin_version(engine.version)
    return _tokens_a_second(engine, config.rollout, workload, rows)


def _tokens_a_second(engine: RolloutEngine, settings: RolloutSettings, workload: Workload, rows: str) -> float:
    prompts = [encode(engine.backbone.family, example.student) for example in read_examples(rows)]
    tokens = 0
    seconds = 0.0
    for step, first in enumerate(range(0, len(prompts), workload.prompts)):
        numbers = range(first, first + workload.prompts)
        seeds = [range(number * workload.samples, (number + 1) * workload.samples) for number in numbers]
        start = now()
        groups = engine.sample([prompts[number] for number in numbers], seeds, settings)
        if step >= WARM_UP_STEPS:
            seconds += now() - start
            tokens += sum(len(trajectory.ids) for group in groups for trajectory in group)
    return tokens / seconds
