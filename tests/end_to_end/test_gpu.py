"""The CUDA paths against the same float64 reference."""

import pytest

from tests.support import checkpoints
from tests.support.files import write_rows_for
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.oracle import reference_step
from tests.support.ranks import launch
from tests.support.runs import assert_close

ONE, TWO = pytest.mark.gpu, pytest.mark.gpu(count=2)


def on_gpus(folder, settings, ranks):
    settings = settings | {"train.max_tokens_per_micro_batch": 200}
    return launch(folder, ["torchrun", "--nproc_per_node", str(ranks)], settings, cpu=False).succeeded()


@pytest.mark.parametrize(
    ("ranks", "stage", "placement", "teacher_device"),
    [
        pytest.param(1, 0, "auto", "cuda", marks=ONE),
        pytest.param(1, 2, "cpu", "cpu", marks=ONE),
        pytest.param(1, 3, "colocate", "cuda:0", marks=ONE),
        pytest.param(1, 2, "complement", "cuda:1", marks=TWO),
        pytest.param(2, 0, "cuda:0", "cuda", marks=TWO),
        pytest.param(2, 3, "auto", "cuda:0", marks=TWO),
    ],
)
def test_float32_matches_the_reference(
    tmp_path, monkeypatch, base, student, teacher, rows, ranks, stage, placement, teacher_device
):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # cuDNN would round the tower's convolution to 10 bits
    settings = {"student.dtype": "float32", "train.zero_stage": stage, "teacher.placement": placement}
    result = on_gpus(tmp_path, base | REVEALING_STEP | settings, ranks)
    assert f"Rank 0: student on cuda:0, teacher on {teacher_device}" in result.output
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts))


@TWO
@pytest.mark.parametrize("stage", [2, 3])
def test_sequence_parallelism_matches_the_reference(tmp_path, monkeypatch, base, student, teacher, rows, stage):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    settings = {"student.dtype": "float32", "train.zero_stage": stage, "train.sequence_parallel_size": 2}
    result = on_gpus(tmp_path, base | REVEALING_STEP | settings, 2)
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts))


@pytest.mark.gpu
@pytest.mark.parametrize(("stage", "offload"), [(0, False), (2, True), (3, False)])
def test_bfloat16_is_close_to_the_reference(tmp_path, base, student, teacher, rows, stage, offload):
    settings = {"student.dtype": "bfloat16", "train.zero_stage": stage, "train.offload_optimizer": offload}
    result = on_gpus(tmp_path, base | settings | {"train.activation_checkpointing": True}, 1)
    metrics, _ = reference_step(student, teacher, rows, result.rollouts)
    assert result.steps[0]["loss"] == pytest.approx(metrics["loss"], rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "takes"), [(checkpoints.qwen_vl, ("image", "video")), (checkpoints.internvl, ("image",))]
)
def test_other_families_match_the_reference(tmp_path, monkeypatch, base, build, takes):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    student, teacher, rows = build(tmp_path / "a"), build(tmp_path / "b", seed=1), write_rows_for(takes, tmp_path)
    settings = {"student.model": student, "teacher.model": teacher, "data.train": rows, "student.freeze": []}
    result = on_gpus(tmp_path, base | REVEALING_STEP | settings | {"student.dtype": "float32"}, 1)
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts), frozen=())


@pytest.mark.gpu
@pytest.mark.parametrize(("stage", "offload"), [(0, False), (2, False), (2, True), (3, False)])
def test_a_run_goes_on_from_its_checkpoint(tmp_path, resumable, stage, offload):
    settings = resumable | {"student.dtype": "float32", "train.lr_schedule": "constant"}
    settings |= {"train.zero_stage": stage, "train.offload_optimizer": offload}
    on_gpus(tmp_path, settings | {"train.steps": 3}, 1)
    assert_close(on_gpus(tmp_path, settings, 1), on_gpus(tmp_path / "whole", settings, 1))
