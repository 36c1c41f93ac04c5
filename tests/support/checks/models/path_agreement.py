"""Checks that a family takes the path that it should, and that the packed and the plain path agree on it."""

from opsd.config.methods import RolloutSettings
from opsd.distributed.universal import trained_weights
from opsd.models.backbones.plain import PlainBackbone
from tests.support.families import assert_greedy_samples_follow_lone_forwards
from tests.support.parts import make_groups, make_models, sampled_ids

TRAINED_PARTS = {"all weights": {"student.freeze": []}, "LoRA": {"student.lora": {"r": 2}}}


def assert_samples_greedily_on_its_own_path(checkpoint, rows, caplog, is_plain=False):
    """A fault in the packed path sends a model down the plain one, where its samples would be right all the same."""
    assert_greedy_samples_follow_lone_forwards(checkpoint, rows)
    assert ("plain path" in caplog.text) == is_plain


def assert_bfloat16_keeps_the_path(family):
    backbone = make_models(family.student, {"student.dtype": "bfloat16"}).student.network
    assert isinstance(backbone, PlainBackbone) == (family.name == "gemma3")


def assert_both_paths_train_the_same_weights_and_sample_alike(family, trained):
    """`trained` is a key of `TRAINED_PARTS`."""
    chosen = make_models(family.student, TRAINED_PARTS[trained])
    plain = make_models(family.student, TRAINED_PARTS[trained] | {"train.backbone": "plain"})
    assert isinstance(plain.student.network, PlainBackbone)
    assert _trained_shapes(chosen) == _trained_shapes(plain)
    assert _samples(chosen, family.rows) == _samples(plain, family.rows)


def _trained_shapes(models):
    return [(name, weight.shape) for name, weight in trained_weights(models.student).items()]


def _samples(models, rows):
    prompts = [group.student for group in make_groups(models, rows)]
    seeds = [[3 * row, 3 * row + 1, 3 * row + 2] for row in range(len(prompts))]
    return sampled_ids(models.rollout_engine, prompts, seeds, RolloutSettings(samples_per_prompt=3, max_new_tokens=8))
