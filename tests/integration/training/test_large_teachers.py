"""Teachers that are sharded over the ranks, or wait in host memory, against the float64 reference."""

import signal
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.ema import assert_an_ema_is_right_and_resumes
from tests.support.families import BUILDERS
from tests.support.files import copy_checkpoint, write_picture, write_rows, write_rows_for
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.interruptions import train_until
from tests.support.oracle import reference_step
from tests.support.ranks import run_ranks, train, write_config
from tests.support.runs import assert_close, assert_identical
from tests.support.steps import around_each_step

SHARDED = {"teacher.placement": "sharded", "train.max_tokens_per_micro_batch": 200}


def require_only_a_share():
    """Before and after each step, the teacher's layers hold no matrix, and a rank holds its share of each."""

    def check(components):
        decoder = components.models.teachers["teacher"].backbone.decoder
        matrices = [each for name, each in decoder.named_parameters() if "_proj" in name and each.ndim > 1]
        assert matrices and all(each.untyped_storage().nbytes() <= 4 for each in matrices)
        assert all(len(each.ds_tensor) == -(-each.numel() // components.world.size) for each in matrices)

    around_each_step(lambda components, take, _: (check(components), take(), check(components))[1])


def assert_matches(result, student, teacher, rows, **comparison):
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts), **comparison)


@pytest.mark.parametrize(("ranks", "stage"), [(2, 0), (2, 2), (2, 3), (3, 1), (3, 3)])
def test_a_sharded_teacher_gives_the_reference(tmp_path, base, student, teacher, rows, ranks, stage):
    settings = base | REVEALING_STEP | SHARDED | {"train.zero_stage": stage}
    result = train(tmp_path, settings, ranks, prepare=require_only_a_share).succeeded()
    assert f"teacher on cpu (sharded over {ranks} ranks)" in result.output
    assert_matches(result, student, teacher, rows)


def gather_as_a_gpu_does():
    from opsd.distributed import shards

    shards._by_broadcasts = shards._by_deepspeed


def test_deepspeeds_own_gather_gives_the_same_run(tmp_path, resumable):
    settings = resumable | SHARDED | {"train.zero_stage": 3, "train.steps": 2, "eval.gather_weights": False}
    settings |= {"teacher.model": "ema"}
    theirs = train(tmp_path / "theirs", settings, 3, prepare=gather_as_a_gpu_does).succeeded()
    assert_identical(theirs, train(tmp_path, settings, 3).succeeded())


@pytest.mark.parametrize(("ranks", "stage", "prompts"), [(2, 2, 1), (2, 3, 2), (3, 2, 2), (3, 3, 2)])
def test_ranks_without_an_image_or_without_work(tmp_path, base, student, teacher, ranks, stage, prompts):
    both = [{"id": "a", "prompt": "What?", "images": [write_picture(tmp_path / "a.png", 70, 50)]}]
    rows = write_rows(tmp_path / "rows.jsonl", [*both, {"id": "b", "prompt": "Hm?"}][:prompts])
    settings = {"data.train": rows, "train.prompts_per_step": prompts, "student.freeze": [], "train.zero_stage": stage}
    settings["teacher.prefix_cache_mb"] = 8  # its misses are further passes, on one rank only
    result = train(tmp_path, base | REVEALING_STEP | SHARDED | settings, ranks).succeeded()
    assert_matches(result, student, teacher, rows, frozen=())


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_vl_moe", "qwen3_5", "gemma3"])
def test_experts_recurrent_layers_and_the_plain_path(tmp_path, base, name):
    build, tower = BUILDERS[name]
    student, teacher = build(tmp_path / "student", stop_ids=MANY_STOP_IDS), build(tmp_path / "teacher", seed=1)
    rows = write_rows_for(() if name == "qwen3_moe" else ("image",), tmp_path)
    settings = {"student.model": student, "teacher.model": teacher, "data.train": rows, "train.zero_stage": 3}
    result = train(tmp_path, base | REVEALING_STEP | SHARDED | settings, 2, prepare=require_only_a_share).succeeded()
    assert ("plain path" in result.output) == (name == "gemma3")
    assert_matches(result, student, teacher, rows, frozen=tower)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, {"teacher.model": "self", "train.zero_stage": 2}),
        (3, {"teacher.model": "self", "train.zero_stage": 3, "teacher.offload": True}),
        (2, {"train.sequence_parallel_size": 2}),
        (1, {}),
        (1, {"teacher.placement": "colocate", "teacher.offload": True}),
        (2, {"teacher.placement": "auto", "teacher.offload": True, "teacher.model": "self", "train.zero_stage": 3}),
    ],
    ids=["self", "self, shards on the host", "sequence groups", "one rank", "offloaded", "offloaded self"],
)
def test_other_layouts(tmp_path, base, student, rows, ranks, settings):
    result = train(tmp_path, base | REVEALING_STEP | SHARDED | settings, ranks).succeeded()
    assert ("waiting in host memory" in result.output) == ("teacher.offload" in settings)
    assert_matches(result, student, student if "teacher.model" in settings else base["teacher.model"], rows)


def some_tokens_only(batch):
    """Its trial does not meet row r3, so that teacher's pass is run late, and on one rank."""
    teacher = batch.teachers["other"] if any(row["id"] == "r3" for row in batch.rows) else batch.teacher_logits
    chosen = torch.tensor([row["id"] == "r3" for row in batch.rows])[:, None]
    return -(teacher.where(chosen, batch.teacher_logits).softmax(-1) * batch.student_logits.log_softmax(-1)).sum(-1)


def by_teacher(samples):
    return [sample.teacher_logprobs.exp() + 0.5 for sample in samples]


def test_named_teachers_late_passes_and_evaluation(tmp_path, resumable):
    settings = resumable | {"train.steps": 3, "teachers.other.model": "self", "train.zero_stage": 3}
    settings |= {"loss.routing": f"{__name__}:some_tokens_only", "loss.token_weights": f"{__name__}:by_teacher"}
    whole = train(tmp_path / "whole", settings).succeeded()
    layout = {"teacher.placement": "sharded", "teachers.other.placement": "sharded", "eval.gather_weights": False}
    sharded = train(tmp_path, settings | layout, 2).succeeded()
    assert_close(sharded, whole)
    for name in ("eval/accuracy", "eval/teacher_accuracy"):
        assert sharded.evaluations[0][name] == whole.evaluations[0][name]


def replies_of_both(folder):
    from opsd.evaluation import Evaluator

    ask = Evaluator.replies

    def replies(evaluator, engine, side, *others):
        found = ask(evaluator, engine, side, *others)
        if evaluator.world.is_main:
            with (folder / "replies.txt").open("a") as file:
                print(side, [each.text for each in found], file=file)
        return found

    Evaluator.replies = replies


def test_streamed_models_decode_the_same_replies(tmp_path, resumable):
    streamed = SHARDED | {"train.zero_stage": 3, "eval.gather_weights": False}
    for name, ranks, layout in (("whole", 1, {}), ("streamed", 3, streamed), ("without", 1, {"eval.teachers": False})):
        settings = resumable | {"train.steps": 1} | layout
        train(tmp_path / name, settings, ranks, prepare=partial(replies_of_both, tmp_path / name)).succeeded()
    whole, streamed, without = ((tmp_path / n / "replies.txt").read_text() for n in ("whole", "streamed", "without"))
    assert streamed == whole and "\nteacher [" in whole and "\nteacher [" not in without


def test_the_probe_takes_a_sharded_teacher(tmp_path, resumable):
    found = []
    for ranks, layout in ((1, {}), (2, SHARDED)):
        config = write_config(tmp_path / str(ranks), resumable | layout)
        result = run_ranks(tmp_path / str(ranks), ["probe", "--config", config], ranks).succeeded()
        found.append(result.output[result.output.index("On 7 examples") :])
    assert found[0] == found[1]


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["full", "LoRA"])
def test_a_sharded_ema_is_the_average_on_paper(tmp_path, resumable, lora):
    assert_an_ema_is_right_and_resumes(tmp_path, resumable | {"teacher.placement": "sharded"}, lora)


def test_a_sharded_ema_resumes_bit_for_bit_and_on_other_ranks(tmp_path, resumable):
    settings = resumable | SHARDED | {"teacher.model": "ema", "teacher.ema_rate": 0.25, "data.eval": None}
    whole = train(tmp_path / "whole", settings, 2, prepare=require_only_a_share).succeeded()
    assert_close(whole, train(tmp_path / "alone", settings | {"teacher.placement": "auto"}).succeeded())
    for ranks, layout in ((2, {}), (3, {"train.zero_stage": 3}), (1, {"teacher.offload": True})):
        train_until(3, tmp_path / str(ranks), settings, 2)
        resumed = train(tmp_path / str(ranks), settings | layout, ranks).succeeded()
        assert "Resuming after step 3" in resumed.output
        (assert_identical if ranks == 2 else assert_close)(resumed, whole)
        found, expected = (load_file(run.folder / "final/model.safetensors") for run in (resumed, whole))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def require_the_students_shards():
    def wrapper(components, take, _):
        ours, theirs = (dict(each.decoder.named_parameters()) for each in components.models.backbones)
        name = "layers.0.mlp.up_proj"
        assert ours[f"{name}.base_layer.weight"].ds_tensor.data_ptr() == theirs[f"{name}.weight"].ds_tensor.data_ptr()
        return take()

    around_each_step(wrapper)


def test_under_lora_a_sharded_self_teacher_uses_the_students_shards(tmp_path, resumable):
    settings = resumable | {"teacher.model": "self", "student.lora": {"r": 2}, "train.steps": 3}
    sharded = train(tmp_path, settings | SHARDED | {"train.zero_stage": 3}, 2, prepare=require_the_students_shards)
    assert_close(sharded.succeeded(), train(tmp_path / "alone", settings).succeeded())


def break_the_files_of_rank_1():
    from opsd.models.loading import weight_files

    read, calls = weight_files._Files.read, iter(range(10**6))

    def failing(files, name):
        if torch.distributed.get_rank() == 1 and next(calls) == 20:
            raise OSError("Stale file handle")
        return read(files, name)

    weight_files._Files.read = failing


def test_one_rank_that_cannot_read_the_teacher_ends_all(tmp_path, base, teacher):
    settings = base | SHARDED | {"teacher.model": copy_checkpoint(teacher, tmp_path / "teacher")}
    train(tmp_path, settings, 2, prepare=break_the_files_of_rank_1).refused("teacher.model: cannot read", "Stale file")


def test_a_signal_while_a_sharded_teacher_answers(tmp_path, resumable):
    settings = resumable | SHARDED | {"train.steps": 1}
    stopped = train(tmp_path, settings, 2, prepare=signal_in_the_teacher)
    assert stopped.status == 143 and "Traceback" not in stopped.output and not stopped.evaluations, stopped.output


def signal_in_the_teacher():
    from opsd.distributed import shards

    gather, calls = shards._gather, iter(range(10**6))

    def signalling(weight):
        if torch.distributed.get_rank() == 1 and next(calls) == 80:  # its trial takes 44
            signal.raise_signal(signal.SIGTERM)
        return gather(weight)

    shards._gather = signalling
