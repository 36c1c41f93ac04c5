"""Hooks into the training loop of this process."""

from functools import partial


def around_each_step(wrapper):
    """`wrapper(pipeline, take, step)` runs in place of each step, and calls `take()` to take it."""
    from opsd.training import trainer

    take = trainer.train_step
    trainer.train_step = lambda pipeline, step: wrapper(pipeline, partial(take, pipeline, step), step)


def spoil_before(step, path):
    """Overwrites an image after the rows were checked."""

    def spoiling(_, take, current):
        if current == step:
            path.write_bytes(b"no image")
        return take()

    around_each_step(spoiling)
