"""An EMA teacher under ZeRO-3, against the value worked out on paper."""

from functools import partial

import torch

from tests.support.interruptions import train_until
from tests.support.ranks import train
from tests.support.runs import assert_identical
from tests.support.steps import around_each_step


def save_the_students_weights(folder):
    def wrapper(pipeline, take, step):
        def record(at):
            with pipeline.engine.gathered_parameters():
                torch.save(
                    {name: weight.clone() for name, weight in pipeline.engine.weights.items()}, folder / f"{at}.pt"
                )

        if step == 1:
            record(f"{pipeline.world.rank}-0")
        result = take()
        record(f"{pipeline.world.rank}-{step}")
        return result

    around_each_step(wrapper)


def assert_an_ema_is_right_and_resumes(tmp_path, resumable, lora):
    settings = resumable | {"teacher.model": "ema", "teacher.ema_rate": 0.25, "student.lora": lora, "data.eval": None}
    settings |= {"train.zero_stage": 3, "train.steps": 3, "student.freeze": []}
    whole = train(tmp_path / "whole", settings, 2, prepare=partial(save_the_students_weights, tmp_path)).succeeded()
    s0, s1, s2 = (torch.load(tmp_path / f"0-{step}.pt") for step in range(3))
    for name in s0:
        expected = 0.75**2 * s0[name] + 0.75 * 0.25 * s1[name] + 0.25 * s2[name]
        torch.testing.assert_close(torch.load(whole.folder / f"checkpoints/step-000002/teacher/{name}.pt"), expected)
    assert all(("lora" in name) == bool(lora) for name in s0) and any(not s0[n].equal(s2[n]) for n in s0)
    train_until(2, tmp_path, settings, 2)
    assert_identical(train(tmp_path, settings, 2).succeeded(), whole)
