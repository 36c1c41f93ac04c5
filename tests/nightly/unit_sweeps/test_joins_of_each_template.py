"""Joins and calls under every template that TRL ships, and with the published models' own files."""

import pytest

from opsd.errors import UserError
from opsd.holders import open_model
from opsd.models.chat.sampled_turns import check_calls_are_parsable
from opsd.types import ImageSlot
from tests.support import checkpoints
from tests.support.chat_templates import TEMPLATES, published_template
from tests.support.joins import (
    CALLS,
    VIEW,
    assert_calls_are_read_back,
    assert_joins_match_the_whole_chat,
    assert_text_forges_nothing,
    family_like_published,
    join_after,
    results,
)
from tests.support.published import without_weights

NEED_TYPED_PARTS = ("idefics", "llava_next", "smolvlm")
UNREAD_CALLS = ("inkling", "muse")
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.startswith(NEED_TYPED_PARTS))
PUBLISHED = [
    *("InternVL3-1B-hf", "Qwen2-VL-2B-Instruct", "Qwen2.5-1.5B-Instruct", "Qwen2.5-VL-3B-Instruct"),
    *("Qwen2.5-VL-7B-Instruct", "Qwen3-1.7B", "Qwen3-VL-2B-Instruct", "Qwen3-VL-4B-Instruct", "Qwen3.5-0.8B"),
    *("llava-onevision-qwen2-0.5b-ov-hf", "llava-onevision-qwen2-7b-ov-hf"),
]


@pytest.mark.parametrize("name", NAMES)
def test_a_template_that_trl_ships_joins_turns_and_has_its_calls_read(name, tmp_path):
    family = family_like_published(published_template(name), tmp_path)
    assert_joins_match_the_whole_chat(family)
    assert_text_forges_nothing(family)
    if name.startswith(UNREAD_CALLS):
        with pytest.raises(UserError, match="response_template"):
            check_calls_are_parsable(family, VIEW)
    else:
        assert_calls_are_read_back(family)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_joins_turns_and_has_its_calls_read(name, tmp_path):
    family = open_model("student", without_weights(name, tmp_path), {}).family
    assert_joins_match_the_whole_chat(family, with_images=bool(family.modalities))
    assert_text_forges_nothing(family)
    assert_calls_are_read_back(family)


@pytest.mark.parametrize("name", ["idefics2", "idefics3", "llava_next", "smolvlm", "smolvlm_v2"])
def test_a_template_that_needs_typed_parts_joins_turns(name, tmp_path):
    folder = checkpoints.smolvlm(tmp_path)
    family = open_model("student", folder, {"chat_template": published_template(name)}).family
    assert_joins_match_the_whole_chat(family, with_images=True)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_think", "glm5_3_flash", "gemma4_v10", "mistral_large_4"])
def test_a_result_shows_its_image_under_each_template_for_typed_parts_and_calls(name, tmp_path):
    template = published_template(name)
    for marker in ("<|vision_start|><|image_pad|><|vision_end|>", "<|image|>", "[IMG]"):
        template = template.replace(marker, "<image>")
    family = open_model("student", checkpoints.llava_onevision(tmp_path), {"chat_template": template}).family
    join = join_after(family, "A", results(CALLS[:1], "Before", ImageSlot(), "after."), CALLS[:1])
    assert len(join.images) == 1
    assert "Before" in join.text and "after." in join.text and "'type'" not in join.text
