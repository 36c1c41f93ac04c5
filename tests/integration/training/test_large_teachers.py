"""Teachers that are sharded over the ranks, or wait in host memory, against the float64 oracle."""

import itertools
import signal
from functools import partial

import pytest
import torch

from tests.support.checks.training import large_teachers
from tests.support.checks.training.large_teachers import SHARDED, SHARDED_EMA, record_replies
from tests.support.checks.training.runs import NO_CHECKPOINTS, write_text_task
from tests.support.files import copy_checkpoint
from tests.support.ranks import run_ranks, train, write_config
from tests.support.runs import assert_close


@pytest.fixture(scope="module")
def text_run(resumable, tmp_path_factory):
    return resumable | write_text_task(tmp_path_factory.mktemp("text"))


def gather_as_a_gpu_does_and_require_only_a_share():
    large_teachers.gather_as_a_gpu_does()
    large_teachers.require_only_a_share()


def test_a_teacher_that_deepspeed_gathers_gives_the_oracle(tmp_path, base):
    prepare = gather_as_a_gpu_does_and_require_only_a_share
    large_teachers.check_sharded_step(tmp_path, base | {"train.zero_stage": 2}, 2, prepare)


def test_a_rank_with_an_image_one_without_and_one_without_work(tmp_path, base):
    large_teachers.check_ranks_without_an_image_or_without_work(tmp_path, base, ranks=3, stage=2, prompts=2)


def test_sharded_experts(tmp_path, base):
    large_teachers.check_sharded_family(tmp_path, base, "qwen3_moe")


def test_an_offloaded_teacher(tmp_path, base):
    large_teachers.check_placement(tmp_path, base | {"teacher.placement": "colocate", "teacher.offload": True}, 1)


def some_tokens_only(batch):
    """Distil row r3 from the teacher `other`. The trial does not meet r3, so that pass is run late, and on one rank."""
    on_r3 = torch.tensor([row["id"] == "r3" for row in batch.rows])
    logits = batch.teacher_logits
    if on_r3.any():
        logits = batch.teachers["other"].where(on_r3[:, None], logits)
    return -(logits.softmax(-1) * batch.student_logits.log_softmax(-1)).sum(-1)


def by_teacher(samples):
    return [sample.teacher_logprobs.exp() + 0.5 for sample in samples]


def train_and_read_replies(folder, settings, ranks=1):
    settings = settings | NO_CHECKPOINTS | {"data.eval": settings["data.train"]}
    result = train(folder, settings, ranks, prepare=partial(record_replies, folder)).succeeded()
    return result, (folder / "replies.txt").read_text()


def test_sharded_teachers_with_late_passes_train_and_decode_as_whole_ones_do(tmp_path, text_run):
    settings = text_run | {"train.steps": 3, "teachers.other.model": "self", "train.zero_stage": 3}
    settings |= {"loss.routing": f"{__name__}:some_tokens_only", "loss.token_weights": f"{__name__}:by_teacher"}
    streamed = {"teacher.placement": "sharded", "teachers.other.placement": "sharded", "eval.gather_weights": False}
    whole, whole_replies = train_and_read_replies(tmp_path / "whole", settings)
    sharded, sharded_replies = train_and_read_replies(tmp_path / "sharded", settings | streamed, 2)

    assert_close(sharded, whole)
    assert sharded_replies == whole_replies
    assert "\nteacher [" in whole_replies
    for name in ("eval/accuracy", "eval/teacher_accuracy"):
        assert sharded.evaluations[0][name] == whole.evaluations[0][name]


def test_the_teacher_can_be_left_out_of_the_evaluation(tmp_path, text_run):
    _, replies = train_and_read_replies(tmp_path, text_run | {"train.steps": 1, "eval.teachers": False})
    assert {line.split()[0] for line in replies.splitlines()} == {"student"}


def test_the_probe_takes_a_sharded_teacher(tmp_path, text_run):
    def findings(folder, changes, ranks):
        config = write_config(folder, text_run | {"data.eval": text_run["data.train"]} | changes)
        output = run_ranks(folder, ["probe", "--config", config], ranks).succeeded().output
        return output[output.index("On 7 examples") :]

    assert findings(tmp_path / "sharded", SHARDED, 2) == findings(tmp_path / "whole", {}, 1)


def test_a_sharded_ema_resumes_on_one_rank_in_host_memory(tmp_path, text_run):
    settings = text_run | SHARDED_EMA | {"train.steps": 5}
    alone = train(tmp_path / "alone", settings | {"teacher.placement": "auto"}).succeeded()
    large_teachers.check_resuming_elsewhere(tmp_path, settings, {"teacher.offload": True}, 1, alone)


def break_the_files_of_rank_1():
    from opsd.models.loading import weight_files

    read = weight_files._WeightFiles.read
    calls = itertools.count()

    def failing(files, name):
        if torch.distributed.get_rank() == 1 and next(calls) == 20:
            raise OSError("Stale file handle")
        return read(files, name)

    weight_files._WeightFiles.read = failing


def test_one_rank_that_cannot_read_the_teacher_ends_all(tmp_path, base, teacher):
    settings = base | SHARDED | {"teacher.model": copy_checkpoint(teacher, tmp_path / "teacher")}
    train(tmp_path, settings, 2, prepare=break_the_files_of_rank_1).refused("teacher.model: cannot read", "Stale file")


def signal_in_the_teacher():
    from opsd.distributed import shards

    gather = shards._gather
    calls = itertools.count()

    def signalling(weight):
        if torch.distributed.get_rank() == 1 and next(calls) == 80:  # its trial takes 44
            signal.raise_signal(signal.SIGTERM)
        return gather(weight)

    shards._gather = signalling


def test_a_signal_while_a_sharded_teacher_answers(tmp_path, resumable):
    stopped = train(tmp_path, resumable | SHARDED | {"train.steps": 1}, 2, prepare=signal_in_the_teacher)
    assert stopped.status == 143, stopped.output
    assert "Traceback" not in stopped.output
    assert not stopped.evaluations
