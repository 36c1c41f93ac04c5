"""`opsd chat` on tiny models, against the greedy replies of plain transformers."""

import os
import pty
import sys
from pathlib import Path

import pytest
import torch

from opsd.commands.export import export
from opsd.reporting import restore_logging_on_exit
from tests.support import checkpoints
from tests.support.chat_replies import greedy_reply, printed_reply
from tests.support.files import edited_json, write_picture, write_rows
from tests.support.ranks import run_ranks, train


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    """Its generation config would change a greedy reply."""
    folder = checkpoints.text_model(tmp_path_factory.mktemp("text"))
    with edited_json(Path(folder, "generation_config.json")) as settings:
        settings |= {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0, "max_new_tokens": 2}
    return folder


def test_a_prompt_gets_the_greedy_reply_and_a_temperature_gets_others(capsys, text_model):
    greedy = greedy_reply(text_model, "Hello?")
    assert printed_reply(capsys, text_model, "Hello?") == greedy
    assert printed_reply(capsys, text_model, "Hello?", temperature=1e-30) == greedy
    torch.manual_seed(0)
    assert printed_reply(capsys, text_model, "Hello?", temperature=1.0) != greedy


def test_the_reply_is_to_the_image(tmp_path, capsys, teacher):
    image = tmp_path / "a.png"
    write_picture(image, 60, 40)
    reply = printed_reply(capsys, teacher, "What?", [image])
    assert reply == greedy_reply(teacher, "What?", [image]) != greedy_reply(teacher, "What?")


def test_a_run_replies_with_its_template_keywords_and_stops_where_its_samples_did(tmp_path, capsys, text_model):
    stop_ids = [checkpoints.EOS, *range(1, 256, 10)]
    keywords = {"chat_template": checkpoints.TEXT_TEMPLATE + "{{ mood }}", "mood": "Gladly"}
    settings = {
        "student.model": text_model,
        "student.lora": {"r": 2},
        "student.chat_template_kwargs": keywords,
        "teacher.model": checkpoints.text_model(tmp_path / "teacher", seed=1, stop_ids=stop_ids),
        "data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": "One?"}]),
        "train.steps": 1,
        "train.prompts_per_step": 1,
        "train.learning_rate": 0.01,
    }
    run = train(tmp_path, settings).succeeded().folder
    with restore_logging_on_exit():
        export(run, tmp_path / "merged", best=False, merge_lora=True, base_model=None)
    expected = greedy_reply(tmp_path / "merged", "Two?", stop_ids=stop_ids, template_kwargs=keywords)
    assert expected != greedy_reply(tmp_path / "merged", "Two?", stop_ids=checkpoints.EOS, template_kwargs=keywords)
    assert expected != greedy_reply(tmp_path / "merged", "Two?")
    assert expected != greedy_reply(text_model, "Two?", stop_ids=stop_ids, template_kwargs=keywords)
    for holder in (run, run / "final", run / "checkpoints/step-000001"):
        assert printed_reply(capsys, holder, "Two?") == expected
    other = greedy_reply(tmp_path / "merged", "Two?", template_kwargs=keywords | {"mood": "Sad."})
    assert printed_reply(capsys, run, "Two?", settings=["--student.chat_template_kwargs.mood=Sad."]) == other
    assert other != expected and len(expected) > 4


def keep_stdout_apart():
    sys.stdout = Path(os.environ["STDOUT"]).open("w", newline="")  # noqa: SIM115


def test_standard_output_has_the_reply_alone(tmp_path, text_model):
    command = ["chat", "--student.revision", "v1", text_model, "--prompt", "Hello?", "--max-new-tokens", "24"]
    result = run_ranks(tmp_path, command, environment={"STDOUT": tmp_path / "stdout"}, prepare=keep_stdout_apart)
    assert (tmp_path / "stdout").read_bytes().decode() == greedy_reply(text_model, "Hello?")
    assert "revision is not used" in result.succeeded().output and "cut off after 24 tokens" in result.output


def type_at_a_terminal():
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"/image a.png\nHello?\n\x04")
    sys.stdin = os.fdopen(terminal)


def test_at_a_terminal_a_mistake_does_not_end_the_conversation_and_ctrl_d_does(tmp_path, text_model):
    result = run_ranks(tmp_path, ["chat", text_model, "--max-new-tokens=3"], prepare=type_at_a_terminal).succeeded()
    assert result.output.index("error: This is a text model") < result.output.index("cut off after 3 tokens")


def test_mistakes(tmp_path, text_model, teacher):
    (tmp_path / "notes.png").write_text("No picture.")
    image = ["--prompt=What?", f"--image={tmp_path}/notes.png"]
    run_ranks(tmp_path, ["chat", text_model, *image]).refused("text model")
    run_ranks(tmp_path, ["chat", teacher, *image]).refused("notes.png cannot be read")
    run_ranks(tmp_path, ["chat", text_model, "Hello?"]).refused("one MODEL", "--prompt")
    run_ranks(tmp_path, ["chat", text_model, "--train.steps=1"]).refused("does not take --train.steps")
    run_ranks(tmp_path, ["chat", text_model, "--prompt", "long " * 1000]).refused("context is full", "reads 4096")
