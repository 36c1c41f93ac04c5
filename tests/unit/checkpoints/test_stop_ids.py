"""A written model stops where its run's sampling did."""

import pytest
from transformers import GenerationConfig

from opsd.checkpoints import write_model
from opsd.holders import open_model
from tests.support import checkpoints
from tests.support.checkpoints import EOS, PAD
from tests.support.files import edited_json
from tests.support.oracle import load_plain
from tests.support.parts import make_models

TEACHERS_EOS = 7


def base_model(folder):
    """Its EOS is <|endoftext|>, while its template ends a turn with <|im_end|>."""
    checkpoints.text_model(folder, stop_ids=(PAD,), eos_token_id=PAD)
    with edited_json(folder / "tokenizer_config.json") as tokenizer:
        tokenizer["eos_token"] = "<|endoftext|>"
    return str(folder)


@pytest.mark.parametrize("form", ["whole", "merged", "adapter"])
def test_the_end_of_turn_and_the_teachers_eos_follow_the_bases_own(tmp_path, caplog, form):
    base = base_model(tmp_path / "base")
    teacher = checkpoints.text_model(tmp_path / "teacher", stop_ids=(EOS, TEACHERS_EOS, 270))  # 270 is never sampled
    models = make_models(base, {"teacher.model": teacher, "student.lora": None if form == "whole" else {"r": 2}})
    pretrained = open_model("student", base, {})
    write_model(models.exported, pretrained, tmp_path / "out", form == "merged", stop_ids=models.vocabulary.stop_ids)
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [PAD, TEACHERS_EOS, EOS]
    assert ("opsd export --merge-lora" in caplog.text) == (form == "adapter")


def test_a_base_without_a_generation_config_gets_one(tmp_path):
    base = base_model(tmp_path / "base")
    (tmp_path / "base/generation_config.json").unlink()
    write_model(make_models(base).exported, open_model("student", base, {}), tmp_path / "out", False)
    assert load_plain(tmp_path / "out").generation_config.eos_token_id == [PAD, EOS]
