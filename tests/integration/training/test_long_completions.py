"""What only shows at length, or over many micro-batches."""

import json

import pytest

from tests.support import checkpoints
from tests.support.activations import kept_activations
from tests.support.files import write_rows
from tests.support.parts import make_groups, make_models, student_loss
from tests.support.ranks import train


def test_a_completion_of_16384_tokens_is_sampled_and_trained(tmp_path):
    student, teacher = (
        checkpoints.text_model(tmp_path / str(seed), seed=seed, layers=1, max_position_embeddings=32768)
        for seed in (0, 1)
    )
    settings = {"student.model": student, "teacher.model": teacher, "train.steps": 1, "train.prompts_per_step": 1}
    settings |= {"data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go on."}])}
    settings |= {"rollout.min_new_tokens": 16384, "rollout.max_new_tokens": 16384}
    (step,) = train(tmp_path, settings).succeeded().steps
    assert step["completion/mean_length"] == 16384 and step["loss"] > 0 and step["grad_norm"] > 0


def test_the_activations_that_are_kept_grow_in_proportion_to_the_completions(tmp_path):
    models = make_models(checkpoints.text_model(tmp_path, max_position_embeddings=32768))
    rows, kept = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go on."}]), []
    for length in (1024, 10240):
        with kept_activations(models.student.parameters()) as measure:
            _loss = student_loss(models, make_groups(models, rows, [(5,) * length] * 2))
            kept.append(measure())
    assert 9 < kept[1] / kept[0] <= 10


def one_large_and_many_small_gradients():
    """The small ones are each under half of bfloat16's step at 1, so a sum in bfloat16 loses them all."""
    from opsd.objectives.student import Student

    forward, parts = Student.forward, iter([1.0] + [2.0**-9] * 1000)

    def known(student, **inputs):
        loss, stats = forward(student, **inputs)
        return 0 * loss + next(parts) * student.network.decoder.norm.weight[0].float(), stats

    Student.forward = known


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, {}), (2, {"train.zero_stage": 0}), (2, {"train.zero_stage": 1}), (2, {}), (2, {"train.zero_stage": 3})]
    + [(1, {"train.zero_stage": stage, "train.offload_optimizer": True}) for stage in (1, 2)],
    ids=json.dumps,
)
def test_bfloat16_gradients_add_up_in_float32(tmp_path, ranks, layout):
    model, count = checkpoints.text_model(tmp_path / "model", layers=1), 33
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": str(number)} for number in range(count * ranks)])
    settings = {"student.model": model, "student.dtype": "bfloat16", "data.train": rows, "rollout.max_new_tokens": 1}
    settings |= {"train.steps": 1, "train.prompts_per_step": count * ranks, "train.gradient_accumulation_steps": count}
    (step,) = train(tmp_path, settings | layout, ranks, prepare=one_large_and_many_small_gradients).succeeded().steps
    assert step["micro_batches"] == count and step["grad_norm"] == pytest.approx(ranks * (1 + 32 * 2.0**-9), rel=4e-3)


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (1, True), (2, False), (2, True)])
def test_a_bfloat16_run_resumes_exactly(tmp_path, resumable, stage, offload):
    """Float32 sums take other paths in DeepSpeed."""
    settings = resumable | {"student.dtype": "bfloat16", "train.lr_schedule": "constant", "data.eval": None}
    settings |= {"train.zero_stage": stage, "train.offload_optimizer": offload, "train.steps": 4}
    train(tmp_path, settings | {"train.steps": 2}, 2).succeeded()
    runs = [train(folder, settings, 2).succeeded() for folder in (tmp_path, tmp_path / "whole")]
    assert "Resuming after step 2" in runs[0].output
    resumed, whole = ([(step["loss"], step["grad_norm"]) for step in run.steps] for run in runs)
    assert resumed == whole
