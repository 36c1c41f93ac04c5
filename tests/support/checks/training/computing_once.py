"""Checks that the savings of a step really happen, and that a step frees all that it makes."""

import gc
import json
from functools import partial

import pytest
import torch

from tests.support import checkpoints
from tests.support.checks.training.runs import NO_CHECKPOINTS, check_step
from tests.support.files import read_rows, write_picture, write_rows, write_rows_for
from tests.support.ranks import train
from tests.support.steps import around_each_step


def _count_the_students_tokens(path):
    def wrapper(pipeline, take, _):
        counts = []
        embeddings = pipeline.models.student.network.decoder.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
        output = take()
        path.write_text(json.dumps(sum(counts)))
        return output

    around_each_step(wrapper)


def check_passes_over_the_prompts(folder, settings, passes):
    """Check that sampling and training together read each prompt `passes` times, and that the step is exact."""
    prompts = 6
    settings = settings | {"train.prompts_per_step": prompts, "data.shuffle": False}
    result = check_step(folder, settings, prepare=partial(_count_the_students_tokens, folder / "fed.json"))

    (step,) = result.steps
    completions = step["completion/tokens"] - len(result.rollouts)  # a last token is not fed
    last_tokens = prompts if passes == 1 else 0  # each prompt's is fed again, to predict the first of a completion
    expected = passes * prompts * step["prompt/mean_length"] + last_tokens + 2 * completions
    assert json.loads((folder / "fed.json").read_text()) == pytest.approx(expected)


def check_questions_about_one_image_share_it(folder, base, ranks, stage):
    charts = [write_picture(folder / f"{n}.png", 80, 56, seed=n) for n in range(2)]
    questions = [{"id": n, "prompt": f"Bar {'?' * n}", "images": [charts[n % 2]]} for n in range(7)]
    rows = write_rows(folder / "rows.jsonl", questions)
    settings = base | {"data.train": rows, "train.zero_stage": stage, "student.freeze": []}
    result = check_step(folder, settings, ranks, prepare=partial(_count_the_students_tokens, folder / "fed.json"))
    if ranks == 1:
        assert json.loads((folder / "fed.json").read_text()) < 0.7 * 7 * result.steps[0]["prompt/mean_length"]


def check_a_teachers_kept_prefixes_give_the_oracle(folder, base, ranks):
    """Check a step whose groups are split, so that prefixes are read again. Several ranks divide each row."""
    settings = {
        "student.model": checkpoints.qwen_vl(folder / "student"),
        "teacher.model": checkpoints.qwen_vl(folder / "teacher", seed=1),
        "teacher.prefix_cache_mb": 1,
        "data.train": write_rows_for(("image", "video"), folder),
        "train.max_tokens_per_micro_batch": 100,
        "train.sequence_parallel_size": ranks,
    }
    check_step(folder, base | settings, ranks, tower=("visual.patch_embed", "visual.blocks"))


def _count_live_tensors(path):
    def wrapper(pipeline, take, step):
        if step % 7 == 0:  # the same rows each time
            gc.collect()
            tensors = [value for value in gc.get_objects() if isinstance(value, torch.Tensor)]
            with path.open("a") as file:
                print(json.dumps([len(tensors), sum(tensor.nbytes for tensor in tensors)]), file=file)
        return take()

    around_each_step(wrapper)


def check_a_step_leaves_no_tensor_behind(folder, base, stage, steps):
    """Check that as many tensors, and bytes, are alive before every seventh step."""
    settings = {"train.steps": steps, "train.prompts_per_step": 2, "train.zero_stage": stage, "data.shuffle": False}
    settings |= {"rollout.min_new_tokens": 2, "rollout.max_new_tokens": 2, "teacher.prefix_cache_mb": 1}
    prepare = partial(_count_live_tensors, folder / "live.jsonl")
    train(folder, base | NO_CHECKPOINTS | settings, prepare=prepare).succeeded()

    counts = read_rows(folder / "live.jsonl")
    tensors, _ = counts[0]
    assert tensors > 50
    assert counts == [counts[0]] * (steps // 7)
