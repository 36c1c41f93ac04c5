"""A plan counts the models and the passes that evaluations alone need."""

import pytest
import torch

from opsd.commands.plan import summary
from opsd.distributed import Topology, single_process_world
from opsd.planning import Cluster, Workload, with_gpu_defaults
from opsd.preprocessing import open_inputs
from tests.support import checkpoints
from tests.support.parts import make_config


def test_the_drift_costs_a_copy_of_the_student_and_an_evaluation_but_no_step_any_work(tmp_path):
    rows = [{"prompt": "Two and two?", "answer": "4"}]
    settings = {"student.model": checkpoints.text_model(tmp_path), "data.train": rows, "loss.routing": "sft"}
    cluster = Cluster(Topology(1, (torch.device("cuda", 0),)), 1, 80e9)
    plans = []
    for retain in (None, [{"prompt": "Name a river."}]):
        config = with_gpu_defaults(make_config(settings | {"eval.retain": retain}))
        workload = Workload.of(open_inputs(config, single_process_world(), tmp_path), config, torch.bfloat16)
        plans.append(summary(workload, config, cluster))
    without, with_drift = plans
    added = with_drift["phases_gb"]["optimizer"] - without["phases_gb"]["optimizer"]
    assert added == pytest.approx(workload.student.weight_bytes / 1e9, rel=0.1)
    assert "eval" in with_drift["phases_gb"] and "eval" not in without["phases_gb"]
    assert with_drift["step_flops"] == without["step_flops"]
