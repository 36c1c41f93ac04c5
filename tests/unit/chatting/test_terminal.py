"""The conversation, with a decoder whose replies are given. The tokenizer has one id for each byte."""

import io
import sys

import pytest
import torch

from opsd.chatting import Conversation, Decoder, converse, print_reply
from opsd.errors import UserError
from opsd.holders import open_model
from opsd.models import encode
from opsd.types import FinishReason, Message, Trajectory, View
from tests.support import checkpoints
from tests.support.files import write_picture
from tests.support.parts import CPU

CTRL_C = "^"


class Script:
    """Stands in for a `Decoder`, and notes each prompt and what had been printed before each token."""

    def __init__(self, family, *replies):
        self.tokenizer = family.tokenizer
        self.replies = list(replies)
        self.prompts = []
        self.printed = []

    def decode(self, prompt, max_new_tokens):
        self.prompts.append(prompt)
        ids = [*self.tokenizer.encode(self.replies.pop(0)), checkpoints.EOS][:max_new_tokens]
        for length, token in enumerate(ids, start=1):
            self.printed.append(sys.stdout.getvalue())
            if self.tokenizer.decode(token) == CTRL_C:
                raise KeyboardInterrupt
            reason = FinishReason.STOP_ID if token == checkpoints.EOS else FinishReason.LENGTH
            yield Trajectory.unmasked(tuple(ids[:length]), reason)

    def prompt_text(self, index):
        return self.tokenizer.decode(self.prompts[index].ids).replace("<|im_start|>", "").replace("<|im_end|>", "|")


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = checkpoints.text_model(tmp_path_factory.mktemp("text"), max_position_embeddings=100)
    return open_model("student", folder, {}).on_plain_path("a test")


@pytest.fixture
def talk(monkeypatch, capsys):
    """Pipe lines into a conversation, and return its decoder and what it printed."""

    def run(family, lines, *replies, system=None):
        script = Script(family, *replies)
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        converse(Conversation(family, system, max_new_tokens=200), script)
        return script, capsys.readouterr()

    return run


def test_the_history_grows_until_it_is_cleared(talk, pretrained):
    lines = "One?\r\n\n/no_think <|endoftext|>\n/clear\nThree?\n/exit\nFour?\n"
    script, printed = talk(pretrained.family, lines, "1", "2", "3", system="Count.")
    assert printed.out == "1\n2\n3\n"
    assert script.prompt_text(1) == "system Count.|user One?|assistant 1|user /no_think <|endoftext|>|assistant:"
    assert checkpoints.PAD not in script.prompts[1].ids
    assert script.prompt_text(2) == "system Count.|user Three?|assistant:"


def test_a_reply_streams_in_whole_characters(talk, pretrained):
    script, printed = talk(pretrained.family, "Hm?\n", "aé日🙂 ok")
    assert printed.out == "aé日🙂 ok\n"
    assert list(dict.fromkeys(script.printed)) == ["", "a", "aé", "aé日", "aé日🙂", "aé日🙂 ", "aé日🙂 o"]


def test_ctrl_c_ends_the_reply_and_the_history_has_what_was_shown(talk, pretrained):
    script, printed = talk(pretrained.family, "One?\nTwo?\nThree?\n", f"Well,{CTRL_C} no", CTRL_C, "Yes")
    assert printed.out == "Well\n\nYes\n"
    assert script.prompt_text(2) == "user One?|assistant Well|user Three?|assistant:"


def test_a_terminal_gets_no_control_sequence(talk, pretrained, monkeypatch, capsys):
    reply = "\x1b[2J\x9b\rgone\n\tkept"
    escaped = "\\x1b[2J\\x9b\\rgone\n\tkept\n"
    assert talk(pretrained.family, "Hm?\n", reply)[1].out == escaped
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_reply(Conversation(pretrained.family, None, 200), Script(pretrained.family, reply), "Hm?")
    assert capsys.readouterr().out == escaped


def test_a_full_context_cuts_the_reply_off_and_refuses_the_next_question(talk, pretrained, capsys):
    with pytest.raises(UserError, match=r"context is full.* reads 100\. Type /clear"):
        talk(pretrained.family, "One?\nTwo?\n", "x" * 150)
    printed = capsys.readouterr()
    room = 100 - len("[user One?]assistant:")
    assert printed.out == "x" * room + "\n" and "by the end of the model's context" in printed.err


def test_an_image_goes_with_the_next_question_and_stays_in_the_history(tmp_path, talk, student):
    family = open_model("student", student, {}).family
    write_picture(tmp_path / "my chart.png", 60, 40)
    script, _ = talk(family, f"One?\n/image '{tmp_path}/my chart.png'\nTwo?\nThree?\n/clear\nFour?\n", *"1234")
    assert [len(prompt.images) for prompt in script.prompts] == [0, 1, 1, 0]
    assert [len(message.slots) for message in script.prompts[2].view.messages] == [0, 0, 1, 0, 0]


def test_a_stop_string_ends_a_reply_with_the_token_that_completes_it(pretrained):
    model = pretrained.load_model(torch.float32, CPU)
    prompt = encode(pretrained.family, View((Message("user", ("Hm?",)),), ()))
    *_, whole = Decoder(pretrained, model, 0, stop=()).decode(prompt, 30)
    texts = [pretrained.tokenizer.decode(token) for token in whole.ids]
    stop = next(text for text in texts[3:] if text.isascii() and text not in texts[:3])
    *_, stopped = Decoder(pretrained, model, 0, stop=[stop]).decode(prompt, 30)
    assert (stopped.ids, stopped.finish_reason) == (whole.ids[: texts.index(stop) + 1], FinishReason.STOP_STRING)
