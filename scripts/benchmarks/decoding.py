"""The native engine's sampling beside vLLM's: the same weights and prompts, one after the other on the same device."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from opsd.config import build_config
from opsd.models import encode, open_student
from opsd.rollout import RolloutEngine, VllmEngine, Vocabulary
from opsd.setup.model_loading import inference_engine
from opsd.vllm import Server
from scripts.benchmarks.measuring import DEVICE, apart, now
from scripts.benchmarks.trainers import WARM_UP_STEPS
from scripts.benchmarks.workloads import Workload
from tests.support import vllm_server
from tests.support.files import REPOSITORY
from tests.support.parts import read_examples


def compare_with_vllm(workload: Workload, folder: Path, steps: int) -> Iterator[str]:
    rows = workload.write_rows(folder, WARM_UP_STEPS + steps)
    ours = apart(_tokens_a_second, workload, rows, None)
    yield f"opsd: {ours:,.0f} tokens a second"
    options: tuple[list[str], dict[str, str]]
    if DEVICE.type == "cuda":
        venv = Path(os.environ.get("OPSD_VLLM_VENV", REPOSITORY / ".venv-vllm"))
        options = ["--dtype", workload.dtype, "--max-model-len", str(workload.new_tokens + 256)], {}
    else:
        venv, options = vllm_server.VENV, (vllm_server.ARGUMENTS, vllm_server.ENVIRONMENT)
    if not (venv / "bin/vllm").exists():
        yield f"vLLM was not run, since {venv} does not have it."
        return
    with vllm_server.vllm_server(workload.student, folder / "vllm.log", *options) as url:
        theirs = apart(_tokens_a_second, workload, rows, url)
    yield f"vLLM: {theirs:,.0f} tokens a second"
    yield f"opsd takes {theirs / ours:.2f} times as long for a token."


def _tokens_a_second(workload: Workload, rows: str, url: str | None) -> float:
    config = build_config({}, workload.settings(Path("unused"), rows))
    student = open_student(config)
    model = student.load_model(getattr(torch, workload.dtype), torch.device("cpu") if url else DEVICE)
    engine: RolloutEngine = inference_engine(model, student, config)
    if url:
        server = Server(url, workload.student, config.rollout)
        engine = served = VllmEngine([server], engine, Vocabulary.of((student, model)), student.head_width)
        served.version = "initial"
        server.begin_version(served.version)
    prompts, tokens, seconds = [encode(student.family, each.student) for each in read_examples(rows)], 0, 0.0
    for step, first in enumerate(range(0, len(prompts), workload.prompts)):
        numbers, start = range(first, first + workload.prompts), now()
        seeds = [range(number * workload.samples, (number + 1) * workload.samples) for number in numbers]
        groups = engine.sample([prompts[number] for number in numbers], seeds, config.rollout)
        if step >= WARM_UP_STEPS:
            seconds += now() - start
            tokens += sum(len(trajectory.ids) for group in groups for trajectory in group)
    return tokens / seconds
