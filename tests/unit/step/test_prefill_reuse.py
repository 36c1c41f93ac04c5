"""The prefill that sampling lends to training is held no longer than it is of use."""

import gc
import weakref

import pytest

from opsd.distributed.world import single_process_world
from opsd.step.prefill_reuse import PrefillReuse
from tests.support.parts import make_config, make_groups, make_models


@pytest.mark.parametrize(("routed", "is_kept"), [(7, True), (1, False), (0, False)])
def test_it_is_freed_when_it_does_not_pay_or_has_been_taken(student, rows, routed, is_kept):
    """GRPO leaves out each group whose rewards are equal. Activation checkpointing invites a cycle of references."""
    models = make_models(student, {"train.activation_checkpointing": True})
    groups = make_groups(models, rows)
    models.student.network.prefill([groups[0].student])  # the first call imports modules, whose frames linger
    reuse = PrefillReuse(models.student.network, make_config(), single_process_world(), teacher_is_student=False)
    gc.disable()
    try:
        prefill = reuse.start(groups)
        states = [weakref.ref(part) for pair in prefill.states.values() for part in pair]
        assert prefill.hidden.requires_grad and len(states) == 2 * 2
        del prefill
        assert reuse.split(groups[:routed]) == (([groups], []) if is_kept else ([], groups[:routed]))
        assert {state() is not None for state in states} == {is_kept}
        assert (reuse.take() is not None) == is_kept and reuse.take() is None
        assert not any(state() is not None for state in states)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("settings", "facts"),
    [
        ({"train.reuse_prompt_pass": False}, {}),
        ({"train.zero_stage": 3}, {}),
        ({"train.ppo_epochs": 2}, {}),
        ({"rollout.engine": "vllm", "rollout.url": "127.0.0.1:1"}, {}),
        ({}, {"student_keeps_prefill": False}),
        ({}, {"teacher_is_student": True}),
    ],
    ids=str,
)
def test_what_rules_reuse_out(settings, facts):
    assert make_config().reuses_prefill()
    assert not make_config(settings).reuses_prefill(**facts)
