"""Checks of teachers that are sharded over the ranks or wait in host memory, and hooks that ranks install for them."""

from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.checks.training.runs import assert_same_final_weights, check_step, write_unlike_rows
from tests.support.families import BUILDERS
from tests.support.files import write_rows_for
from tests.support.interruptions import train_until
from tests.support.ranks import train
from tests.support.runs import assert_close
from tests.support.steps import around_each_step

SHARDED = {"teacher.placement": "sharded", "train.max_tokens_per_micro_batch": 200}
SHARDED_EMA = SHARDED | {"teacher.model": "ema", "teacher.ema_rate": 0.25, "data.eval": None}


def require_only_a_share():
    """Check before and after each step that the teacher's layers hold no matrix, and a rank only its share of each."""

    def check(pipeline):
        decoder = pipeline.models.teachers["teacher"].backbone.decoder
        matrices = [weight for name, weight in decoder.named_parameters() if "_proj" in name and weight.ndim > 1]
        assert matrices
        for matrix in matrices:
            assert matrix.untyped_storage().nbytes() <= 4
            assert len(matrix.ds_tensor) == -(-matrix.numel() // pipeline.world.size)

    def wrapper(pipeline, take, _):
        check(pipeline)
        output = take()
        check(pipeline)
        return output

    around_each_step(wrapper)


def gather_as_a_gpu_does():
    from opsd.distributed import shards

    shards._gather_by_broadcasts = shards._gather_by_deepspeed


def record_replies(folder):
    """Write the text of each evaluation's replies to replies.txt, one line for each model."""
    from opsd.evaluation import Evaluator

    ask = Evaluator.replies

    def replies(evaluator, engine, side, *others):
        found = ask(evaluator, engine, side, *others)
        if evaluator.world.is_main:
            with (folder / "replies.txt").open("a") as file:
                print(side, [reply.text for reply in found], file=file)
        return found

    Evaluator.replies = replies


def check_sharded_step(folder, settings, ranks, prepare=require_only_a_share):
    result = check_step(folder, settings | SHARDED, ranks, prepare=prepare)
    assert f"teacher on cpu (sharded over {ranks} ranks)" in result.output


def check_ranks_without_an_image_or_without_work(folder, base, ranks, stage, prompts):
    settings = base | write_unlike_rows(folder, prompts) | {"train.zero_stage": stage}
    settings["teacher.prefix_cache_mb"] = 8  # its misses are further passes, on one rank only
    check_sharded_step(folder, settings, ranks)


def check_sharded_family(folder, base, name):
    build, tower = BUILDERS[name]
    settings = {
        "student.model": build(folder / "student", stop_ids=MANY_STOP_IDS),
        "teacher.model": build(folder / "teacher", seed=1, stop_ids=MANY_STOP_IDS),
        "data.train": write_rows_for(("image",) if tower else (), folder),
        "train.zero_stage": 3,
        "rollout.samples_per_prompt": 2,
    }
    result = check_step(folder, base | SHARDED | settings, 2, tower, prepare=require_only_a_share)
    assert ("plain path" in result.output) == (name == "gemma3")


def check_placement(folder, settings, ranks):
    result = check_step(folder, settings, ranks)
    assert ("waiting in host memory" in result.output) == ("teacher.offload" in settings)


def check_resuming_elsewhere(folder, settings, changes, ranks, unbroken):
    """Stop a run on two ranks after step 3, resume it on `ranks` with `changes`, and compare it with `unbroken`."""
    train_until(3, folder, settings, 2)
    resumed = train(folder, settings | changes, ranks).succeeded()
    assert "Resuming after step 3" in resumed.output
    assert_close(resumed, unbroken)
    assert_same_final_weights(resumed, unbroken)
    return resumed
