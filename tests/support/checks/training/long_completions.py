"""Checks of what only shows at length, or over many micro-batches."""

import pytest

from tests.support import checkpoints
from tests.support.checks.training.runs import NO_CHECKPOINTS, write_text_task
from tests.support.files import write_rows
from tests.support.ranks import train


def check_a_long_completion_is_sampled_and_trained(folder, tokens):
    shape = {"layers": 1, "max_position_embeddings": 32768}
    settings = {
        "student.model": checkpoints.text_model(folder / "student", **shape),
        "teacher.model": checkpoints.text_model(folder / "teacher", seed=1, **shape),
        "data.train": write_rows(folder / "rows.jsonl", [{"prompt": "Go on."}]),
        "rollout.min_new_tokens": tokens,
        "rollout.max_new_tokens": tokens,
        "train.steps": 1,
        "train.prompts_per_step": 1,
    }
    (step,) = train(folder, settings).succeeded().steps
    assert step["completion/mean_length"] == tokens
    assert step["loss"] > 0
    assert step["grad_norm"] > 0


def _one_large_and_many_small_gradients():
    """Give one weight a gradient of 1, and then many that are each under half of bfloat16's step at 1."""
    from opsd.objectives.student import Student

    forward = Student.forward
    gradients = iter([1.0] + [2.0**-9] * 1000)

    def with_known_gradient(student, **inputs):
        loss, stats = forward(student, **inputs)
        return 0 * loss + next(gradients) * student.network.decoder.norm.weight[0].float(), stats

    Student.forward = with_known_gradient


def check_bfloat16_gradients_add_up_in_float32(folder, ranks, layout):
    """Check the sum of 33 micro-batches, of which a sum in bfloat16 would lose all but the first."""
    count = 33
    settings = {
        "student.model": checkpoints.text_model(folder / "model", layers=1),
        "student.dtype": "bfloat16",
        "data.train": write_rows(folder / "rows.jsonl", [{"prompt": str(number)} for number in range(count * ranks)]),
        "rollout.max_new_tokens": 1,
        "train.steps": 1,
        "train.prompts_per_step": count * ranks,
        "train.gradient_accumulation_steps": count,
    }
    result = train(folder, settings | NO_CHECKPOINTS | layout, ranks, prepare=_one_large_and_many_small_gradients)
    (step,) = result.succeeded().steps
    assert step["micro_batches"] == count
    assert step["grad_norm"] == pytest.approx(ranks * (1 + 32 * 2.0**-9), rel=4e-3)


def check_a_bfloat16_run_resumes_exactly(folder, resumable, ranks, stage, offload=False):
    """Check a resumed run in bfloat16, whose float32 weights and sums take other paths in each engine."""
    settings = resumable | write_text_task(folder / "task") | {"student.dtype": "bfloat16"}
    settings |= {"train.zero_stage": stage, "train.offload_optimizer": offload}
    settings |= {"train.steps": 4, "train.lr_schedule": "constant"}
    unbroken = train(folder / "unbroken", settings, ranks).succeeded()
    train(folder, settings | {"train.steps": 2}, ranks).succeeded()
    resumed = train(folder, settings, ranks).succeeded()

    assert "Resuming after step 2" in resumed.output
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in resumed.steps] == [step[name] for step in unbroken.steps]
