"""Seeded combinations of the settings that must not change the maths, each against the float64 oracle."""

import random

import pytest

from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.oracle import oracle_step
from tests.support.ranks import train


@pytest.fixture(scope="module")
def oracle_for(family):
    """Give a function from rollouts to the family's oracle step. Layouts that sample alike share one result."""
    steps = {}

    def step_of(rollouts):
        samples = tuple((rollout["id"], *rollout["completion_ids"]) for rollout in rollouts)
        if samples not in steps:
            steps[samples] = oracle_step(family.student, family.teacher, family.rows, rollouts)
        return steps[samples]

    return step_of


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_of_any_family_matches_the_oracle(tmp_path, base, family, oracle_for, seed):
    rng = random.Random(f"{family.name} {seed}")
    ranks = rng.choice([1, 2, 3])
    stage = rng.randrange(4)
    trains_tower = rng.random() < 0.5
    settings = {
        "student.model": family.student,
        "teacher.model": family.teacher,
        "data.train": family.rows,
        "rollout.samples_per_prompt": 2,
        "student.freeze": [] if trains_tower else ["vision_tower"],
        "teacher.prefix_cache_mb": rng.choice([0, 1]),
        "data.workers": rng.choice([0, 2]),
        "rollout.max_cache_tokens": rng.choice([300, 131072]),
        "loss.chunk_tokens": rng.choice([3, 256]),
        "train.zero_stage": stage,
        "train.offload_optimizer": stage > 0 and rng.random() < 0.3,
        "train.sequence_parallel_size": rng.choice([1, 2]) if ranks == 2 else 1,
        "train.max_tokens_per_micro_batch": rng.choice([1, 150, 400, 16384]),
        "train.activation_checkpointing": rng.random() < 0.5,
        "train.reuse_prompt_pass": rng.random() < 0.8,
    }
    result = train(tmp_path, base | REVEALING_STEP | settings, ranks).succeeded()
    frozen = () if trains_tower else family.tower
    assert_step_matches(result, family.student, oracle_for(result.rollouts), frozen)
