import pytest
from PIL import Image

from opsd.rewards.grader import Grader
from opsd.types import Replies
from tests.support.checkpoints import byte_tokenizer
from tests.support.files import write_rows
from tests.support.parts import make_config, read_examples


@pytest.fixture
def grade(tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
    tokenizer = byte_tokenizer()

    def run(texts, row=None, **settings):
        written = {"prompt": "Q", "image": "a.png", "hint": "H"} | (row or {"answer": "A"})
        (example,) = read_examples(write_rows(tmp_path / "rows.jsonl", [written]))
        grader = Grader(make_config({key.replace("__", "."): value for key, value in settings.items()}))
        grader.require_gradable(example, check=True, rewards=True)
        replies = Replies(texts, [tuple(tokenizer.encode(text)) for text in texts])
        return grader.grade(example, replies, 5, check=True, rewards=True)

    return run
