"""A CUDA graph is recorded for a mixture of experts only where no step waits for the host."""

import pytest
import torch

from opsd.config.methods import RolloutSettings
from opsd.rollout.native import backends
from opsd.rollout.native.paged_attention import TorchPagedAttention
from tests.support import checkpoints
from tests.support.files import write_rows_for
from tests.support.parts import make_groups, make_models


@pytest.mark.parametrize(("capability", "has_graphs"), [((9, 0), True), ((8, 0), False)], ids=["Hopper", "Ampere"])
def test_graphs_are_chosen_by_the_gpu(tmp_path, monkeypatch, capability, has_graphs):
    folder = checkpoints.text_model(tmp_path, model_type="qwen3_moe")
    backbone = make_models(folder, {"student.dtype": "bfloat16"}).student.network
    backbone.device = torch.device("cuda:0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(backends, "_try_triton_attention", lambda _: TorchPagedAttention())
    monkeypatch.setattr(backends, "ModelRunner", lambda _, __, graphs: graphs)
    assert (backends.build_runner(backbone, True) is not None) == has_graphs


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_recording_is_tried_that_fails(tmp_path, device, dtype):
    folder = checkpoints.text_model(tmp_path / "model", model_type="qwen3_moe")
    models = make_models(folder, {"student.dtype": dtype, "rollout.cuda_graphs": True}, device, device)
    prompt = make_groups(models, write_rows_for((), tmp_path))[0].student
    settings = RolloutSettings(samples_per_prompt=2, min_new_tokens=4, max_new_tokens=4)
    models.rollout_engine.sample([prompt], [[0, 1]], settings)
    graphs = models.rollout_engine.runner.graphs
    assert (graphs is None) == models.student.network.experts_sync_with_host
    assert graphs is None or not graphs.have_failed
