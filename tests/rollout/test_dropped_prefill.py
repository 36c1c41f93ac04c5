import gc
import weakref

from tests.support.parts import make_groups, make_models


def test_a_pass_that_no_backward_uses_is_freed_under_activation_checkpointing(student, rows):
    """GRPO drops it when no group's rewards differ."""
    models = make_models(student, {"train.activation_checkpointing": True})
    prompts = [group.student for group in make_groups(models, rows)]
    models.rollout_engine.read(prompts)  # the first call imports modules, whose frames linger
    gc.disable()
    try:
        passed = models.rollout_engine.read(prompts)
        states = [weakref.ref(each) for layer in passed.states.values() for pair in layer for each in pair]
        assert passed.hidden.requires_grad and len(states) == 2 * 2 * len(prompts)
        del passed
        assert sum(state() is not None for state in states) == 0
    finally:
        gc.enable()
