"""A plan counts the modules among the objectives, which no ZeRO stage divides."""

import pytest
import torch

from opsd.distributed import Topology, single_process_world
from opsd.planning import Cluster, Workload, checkpoint_bytes, choose_auto_values, estimate
from opsd.preprocessing import open_inputs
from tests.support.parts import make_config

PARAMETERS = 32 * 1000


class Wide(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch.student_hidden).sum(-1)


def test_a_modules_weights_count_in_each_ranks_peak_and_in_a_checkpoint(student, tmp_path):
    devices = tuple(torch.device("cuda", index) for index in range(2))
    cluster = Cluster(Topology(2, devices), 2, 80e9)
    figures = []
    for trains in (False, True):
        module = Wide(32, 1000, bias=False).requires_grad_(trains)
        settings = {"student.model": student, "data.train": [{"prompt": "Why?"}], "train.zero_stage": 3}
        config = make_config(settings | {"loss.routing": module})
        workload = Workload.of(open_inputs(config, single_process_world(), tmp_path), config, torch.float32)
        settled, _ = choose_auto_values(workload, config, cluster)
        figures.append((estimate(workload, settled, cluster).peak, checkpoint_bytes(workload, config)))
    (frozen_peak, frozen_checkpoint), (peak, checkpoint) = figures
    assert peak - frozen_peak == pytest.approx(16 * PARAMETERS, rel=0.15)  # a plan adds a margin
    assert checkpoint - frozen_checkpoint == 12 * PARAMETERS
