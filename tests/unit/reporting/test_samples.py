import json
import random

import pytest

from opsd.config.training import LoggingSettings
from opsd.errors import UserError
from opsd.reporting import samples
from opsd.reporting.sample_files import MAX_STEPS, is_explained_step, read_samples, rewind_samples, write_samples
from tests.support import checkpoints
from tests.support.tokenizer_pairs import sentencepiece_tokenizer


def test_a_character_of_several_tokens_is_written_once():
    tokenizer = checkpoints.byte_tokenizer()
    texts = samples.token_texts(tokenizer, tuple(tokenizer.encode("é 图😀!")))
    assert texts == ["", "é", " ", "", "", "图", "", "", "", "😀", "!"]


def test_the_tokens_of_any_completion_spell_what_the_tokenizer_decodes():
    """Random ids hold broken characters, end in the middle of one, and lie past the tokenizer."""
    tokenizer, rng = checkpoints.byte_tokenizer(), random.Random(0)
    for _ in range(500):
        ids = tuple(rng.choices(range(272), k=rng.randint(1, 12)))
        texts = samples.token_texts(tokenizer, ids)
        assert len(texts) == len(ids) and "".join(texts) == tokenizer.decode(ids)


def test_a_stray_byte_of_a_sentencepiece_vocabulary_leaves_the_text_before_it():
    tokenizer = sentencepiece_tokenizer()
    ids = tokenizer.convert_tokens_to_ids(["▁the", "▁cat", "<0x7A>", "<0xE4>", "▁the", "<0xC3>", "<0xA9>"])
    texts = samples.token_texts(tokenizer, tuple(ids))
    assert texts == ["the", " cat", "z", "", "\ufffd the", "", "é"]


@pytest.mark.parametrize(("every", "steps"), [(1, 777), (10, 100_003)])
def test_a_long_run_keeps_a_bounded_even_spread_of_steps(tmp_path, every, steps):
    settings = LoggingSettings(rollouts_every=every)
    for step in range(1, steps + 1):
        if is_explained_step(step, steps, settings):
            write_samples(tmp_path, {"step": step}, every)
            assert len(list(tmp_path.glob("samples/*"))) <= MAX_STEPS + 2
    first, *between, last = [record["step"] for record in read_samples(tmp_path)]
    assert (first, last) == (1, steps) and len(between) >= MAX_STEPS / 2
    assert between == list(range(between[0], steps, between[0]))
    rewind_samples(tmp_path, between[1])
    assert [record["step"] for record in read_samples(tmp_path)] == [1, *between[:2]]


@pytest.mark.parametrize(("text", "phrase"), [('{"step": ', "is damaged"), (json.dumps({"format": 2}), "has format 2")])
def test_a_file_that_cannot_be_read_is_named(tmp_path, text, phrase):
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples/step-000003.json").write_text(text)
    with pytest.raises(UserError, match=f"step-000003.json {phrase}"):
        read_samples(tmp_path)
