"""What a run does with columns, switches and media that only a whole command shows."""

import pytest

from tests.support import checkpoints
from tests.support.files import FIXTURES, copy_checkpoint, write_rows
from tests.support.ranks import run_ranks, train, write_config

FIELD = FIXTURES / "field"


@pytest.fixture
def quick(base):
    return base | {"train.zero_stage": 0, "train.prompts_per_step": 2, "rollout.samples_per_prompt": 1}


@pytest.mark.parametrize("command", ["check", "train"])
def test_each_unread_column_is_named_once_over_all_ranks_and_sources(tmp_path, quick, command):
    rows = [{"prompt": "Q", "answer": "a", "hint": "H", "passage": "P"}] * 3
    rows = write_rows(tmp_path / "rows.jsonl", [*rows[:2], rows[2] | {"level": 3}])
    settings = quick | {"data.train": rows, "data.eval": rows, "teacher.prompt_template": "{{ hint }} {{ prompt }}"}
    arguments = [command, "--config", write_config(tmp_path, settings)]
    output = run_ranks(tmp_path, arguments, 2 if command == "train" else 1).succeeded().output
    assert [output.count(f"`{name}`") for name in ("hint", "passage", "level", "answer")] == [1, 1, 1, 0]
    assert "The teacher's template reads `hint`, which the student does not see" in output


def test_videos_of_unequal_length_train_in_one_row(tmp_path, quick):
    result = train(tmp_path, quick | {"data.train": str(FIELD / "two-videos-unequal/rows.jsonl")}).succeeded()
    assert {each["id"] for each in result.rollouts} == {1, 2} and result.steps[0]["loss"] > 0


def test_a_teacher_with_more_tokens_at_the_end_teaches(tmp_path, quick):
    tokenizer = checkpoints.byte_tokenizer([*checkpoints.SPECIAL_TOKENS, "<extra>"])
    other = checkpoints.llava_onevision(tmp_path / "other", seed=1, tokenizer=tokenizer)
    assert train(tmp_path, quick | {"teacher.model": other}).succeeded().steps[0]["loss"] > 0


def show_what_is_sampled():
    from opsd.rollout.native.engine import NativeEngine

    def sample(rollout_engine, prompts, seeds, rollout, *rest, take=NativeEngine.sample):
        ending = rollout_engine.backbone.family.tokenizer.decode(prompts[0].ids[-4:])
        print("sampling", rollout.max_new_tokens, ending, flush=True)
        return take(rollout_engine, prompts, seeds, rollout, *rest)

    NativeEngine.sample = sample


def test_the_student_the_teacher_and_evaluation_each_have_their_own_switch(tmp_path, quick, student):
    model = copy_checkpoint(student, tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(checkpoints.CHAT_TEMPLATE + "{{ mode | default('none') }}")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "answer": "a"}])
    settings = quick | {"student.model": model, "teacher.model": "self", "data.train": rows, "data.eval": rows}
    modes = {"student": "ours", "teacher": "hers", "eval": "exam"}
    settings |= {f"{side}.chat_template_kwargs": {"mode": mode} for side, mode in modes.items()}
    settings |= {"eval.max_new_tokens": 2, "student.chat_template_kwargs.mod": 1}
    result = train(tmp_path, settings, prepare=show_what_is_sampled).succeeded()
    sampled = [line for line in result.output.splitlines() if line.startswith("sampling")]
    assert sampled == ["sampling 2 exam", "sampling 2 hers", "sampling 8 ours", "sampling 2 exam"]
    assert result.steps[0]["loss"] > 0 and "nothing to learn" not in result.output
    assert "student.chat_template_kwargs.mod has no effect" in result.output
    train(tmp_path / "long", settings | {"eval.max_new_tokens": 4090}).refused("eval.max_new_tokens (4090)")
