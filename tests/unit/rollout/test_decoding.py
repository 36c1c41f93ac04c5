"""Ended samples leave the decoder, and a recorded step samples what a plain one does."""

from dataclasses import replace
from functools import partial

import pytest

from opsd.config.methods import RolloutSettings
from opsd.rollout.decoding import CudaGraphs
from tests.support import checkpoints
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.files import write_rows_for
from tests.support.graphs import CountedRecorder, record_on_tape
from tests.support.parts import count_calls, make_groups, make_models


def sample(rollout_engine, groups):
    seeds = [[3 * number + n for n in range(3)] for number in range(len(groups))]
    settings = RolloutSettings(max_new_tokens=30, samples_per_prompt=3)
    return rollout_engine.sample([group.student for group in groups], seeds, settings)


def test_the_decoder_is_fed_only_samples_that_go_on(student, rows):
    models = make_models(student)
    groups, calls = make_groups(models, rows), count_calls(models.student.network.decoder)
    lengths = [len(ids) for group in sample(models.rollout_engine, groups) for ids in group]
    fed = [arguments["inputs_embeds"].shape[1] for _, arguments in calls[1:]]
    assert fed == [sum(length > step for length in lengths) for step in range(1, max(lengths))] and fed[-1] < 3


@pytest.mark.parametrize(
    ("build", "takes", "settings"),
    [
        (checkpoints.llava_onevision, ("image",), {"student.lora": {"r": 2}}),
        (checkpoints.qwen_vl, ("image", "video"), {}),
        (checkpoints.text_model, (), {}),
        (partial(checkpoints.qwen3_vl, model_type="qwen3_5"), ("image", "video"), {}),
        (partial(checkpoints.text_model, model_type="qwen3_moe"), (), {"student.lora": {"r": 2}}),
    ],
    ids=["LLaVA-OV with LoRA", "Qwen2-VL", "Llama", "Qwen3.5", "Qwen3-MoE with LoRA"],
)
def test_a_recorded_step_samples_the_same(tmp_path, build, takes, settings):
    models = make_models(build(tmp_path / "model", stop_ids=MANY_STOP_IDS), settings)
    groups = make_groups(models, write_rows_for(takes, tmp_path))
    expected, calls = sample(models.rollout_engine, groups), count_calls(models.student.network.decoder)
    assert sample(replace(models.rollout_engine, graphs=CudaGraphs(record_on_tape)), groups) == expected
    # After the prompts, Python runs the decoder twice for each recording, which comes when half of the rows have ended.
    recorded = [arguments["inputs_embeds"].shape[1] for _, arguments in calls[1:7]]
    assert recorded[::2] == recorded[1::2] and recorded[0] >= 2 * recorded[2] >= 4 * recorded[4]


def test_sampling_goes_on_when_a_graph_cannot_be_recorded(student, rows, caplog):
    def refuse(work, device):
        raise RuntimeError("operation not permitted when stream is capturing")

    models = make_models(student)
    groups = make_groups(models, rows)
    assert sample(replace(models.rollout_engine, graphs=CudaGraphs(refuse)), groups) == sample(
        models.rollout_engine, groups
    )
    assert caplog.text.count("without CUDA graphs") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cuda_graph_is_recorded_and_replayed_and_samples_the_same(student, rows, device, dtype):
    models = make_models(student, {"student.dtype": dtype}, device, device)
    groups, counted = make_groups(models, rows), CountedRecorder.of(models.rollout_engine.graphs, device)
    graphs = CudaGraphs(counted)
    recorded, plain = (sample(replace(models.rollout_engine, graphs=each), groups) for each in (graphs, CudaGraphs()))
    assert graphs.recorder is counted, "sampling fell back to plain steps"
    # A later recording has fewer rows, and so also covers a cache that ended samples have left.
    assert counted.recordings >= 2 and counted.replays >= 8
    # Kernels of other shapes round bfloat16 otherwise, which can turn a close draw.
    same = [first == second for pair in zip(recorded, plain, strict=True) for first, second in zip(*pair, strict=True)]
    assert sum(same) >= (21 if dtype == "float32" else 14)
