"""Jobs at published sizes with nothing set, and what the planner chooses for them on one GPU."""

from dataclasses import dataclass

import torch

from opsd.distributed import Topology, single_process_world
from opsd.planning import Cluster, Workload, choose_auto_values, estimate, with_gpu_defaults
from opsd.preprocessing import open_inputs
from tests.support.files import write_picture, write_rows
from tests.support.parts import make_config
from tests.support.published import without_weights

SMALL_LLAVA = "llava-onevision-qwen2-0.5b-ov-hf"
LARGE_LLAVA = "llava-onevision-qwen2-7b-ov-hf"


@dataclass(frozen=True)
class Job:
    student: str
    prompts: int
    samples: int
    new_tokens: int
    teacher: str = "self"
    lora: dict | None = None
    least_gigabytes: int = 24  # of the sizes that are tried


JOBS = {
    "Qwen3-1.7B, 32 x 8 x 2,048": Job("Qwen3-1.7B", 32, 8, 2048, least_gigabytes=80),
    "Qwen3-1.7B, 256 x 1 x 128": Job("Qwen3-1.7B", 256, 1, 128, least_gigabytes=80),
    "Qwen3-1.7B with LoRA, 32 x 8 x 2,048": Job("Qwen3-1.7B", 32, 8, 2048, lora={}),
    "LLaVA-OneVision 0.5B, 32 x 8 x 256": Job(SMALL_LLAVA, 32, 8, 256),
    "The 0.5B taught by the 7B, 32 x 8 x 256": Job(SMALL_LLAVA, 32, 8, 256, teacher=LARGE_LLAVA, least_gigabytes=40),
    "The 7B with LoRA, 32 x 8 x 256": Job(LARGE_LLAVA, 32, 8, 256, lora={}),
}


def one_gpu(gigabytes):
    return Cluster(Topology(1, (torch.device("cuda", 0),)), 1, gigabytes * 1e9)


def traced(folder, settings, trains=True):
    """Return the workload of some settings, and their config as a GPU reads it."""
    config = with_gpu_defaults(make_config(settings))
    inputs = open_inputs(config, single_process_world(), folder / "charts")
    return Workload.of(inputs, config, torch.bfloat16, trains), config


def chosen_for(workload, config, gigabytes):
    """Return the planner's values for one GPU of that size, and the plan with them."""
    settled, values = choose_auto_values(workload, config, one_gpu(gigabytes))
    return values, estimate(workload, settled, one_gpu(gigabytes))


def settings_of(job, folder):
    """A question has 200 tokens, or 20 and a chart. The teacher is told 100 more."""
    row = {"prompt": " so" * 200}
    if job.student in (SMALL_LLAVA, LARGE_LLAVA):
        row = {"prompt": " so" * 20, "images": [write_picture(folder / "chart.png", 800, 557)]}
    row["teacher_prompt"] = row["prompt"] + " so" * 100
    return {
        "student.model": without_weights(job.student, folder),
        "student.lora": job.lora,
        "teacher.model": "self" if job.teacher == "self" else without_weights(job.teacher, folder),
        "data.train": write_rows(folder / "rows.jsonl", [row] * job.prompts),
        "rollout": {"samples_per_prompt": job.samples, "max_new_tokens": job.new_tokens},
        "train.prompts_per_step": job.prompts,
    }
