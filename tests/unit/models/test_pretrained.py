from pathlib import Path

import pytest
import torch

from opsd.batching.packing import pack
from opsd.errors import UserError
from opsd.holders import open_model
from opsd.models.encoding import encode
from tests.support import checkpoints
from tests.support.checks.models.prompt_lengths import assert_ids_lengths_and_features_agree, blank_view
from tests.support.files import copy_checkpoint, edited_weights, key_ending
from tests.support.parts import make_groups, make_models, teacher_inputs, teacher_prompt_of


def test_llava_counts_agree_on_odd_sizes(tmp_path, student):
    assert_ids_lengths_and_features_agree(student, tmp_path, random_cases=20)


@pytest.mark.parametrize("smol", ["SmolVLM"], indirect=True)
def test_smolvlm_counts_agree_on_odd_sizes(tmp_path, smol):
    assert_ids_lengths_and_features_agree(smol, tmp_path, random_cases=20)


def test_the_real_token_geometry(tmp_path):
    family = open_model("student", checkpoints.llava_onevision(tmp_path, tile=384, patch=14), {}).family
    (image,) = encode(family, blank_view(tmp_path, [(557, 800)])).images
    assert (len(image.tiles), image.tokens) == (7, 729 + 54 * (77 + 1))


@pytest.mark.parametrize(
    "settings",
    [
        {"vision_aspect_ratio": "anyres_max_2"},
        {"vision_feature_select_strategy": "default"},
        {"num_image_tokens": 9},
        {"image_grid_pinpoints": [[28, 56], [56, 28]]},
        {"size": {"height": 14, "width": 14}},
        {"crop_size": {"height": 14, "width": 14}},
        {"do_resize": False},
    ],
)
def test_a_llava_processor_that_disagrees_with_its_model_is_mended(tmp_path, student, caplog, settings):
    view = blank_view(tmp_path, [(150, 200)])
    expected = encode(open_model("student", student, {}).family, view)
    assert not caplog.messages
    mended = encode(open_model("student", student, settings).family, view)
    assert torch.equal(mended.ids, expected.ids) and mended.images[0].digest == expected.images[0].digest
    assert len(caplog.messages) == 1 and f"processor has {next(iter(settings))} = " in caplog.text


@pytest.mark.parametrize("settings", [{"image_seq_len": 9}, {"max_image_size": {"longest_edge": 16}}])
def test_a_smolvlm_processor_is_mended_too(tmp_path, smol, caplog, settings):
    view = blank_view(tmp_path, [(50, 70)])
    expected, mended = (encode(open_model("student", smol, each).family, view) for each in ({}, settings))
    assert torch.equal(mended.ids, expected.ids) and len(caplog.messages) == 1


def test_a_misspelt_processor_setting(smol):
    with pytest.raises(UserError, match=r"student\.processor\.do_image_split\. Did you mean do_image_splitting\?"):
        open_model("student", smol, {"do_image_split": False})


@pytest.mark.parametrize("damage", ["missing", "reshaped", "cut off"])
def test_damaged_weights_are_fatal(tmp_path, teacher, damage):
    broken = copy_checkpoint(teacher, tmp_path / "broken")
    with edited_weights(broken) as weights:
        head = weights.pop(key := key_ending(weights, "lm_head.weight"))
        if damage != "missing":
            weights[key] = head[:-1].clone()
    if damage == "cut off":
        file = Path(broken, "model.safetensors")
        file.write_bytes(file.read_bytes()[:-100])
    cause = "" if damage == "cut off" else r".*lm_head\.weight"
    with pytest.raises(UserError, match=rf"teacher\.model: cannot load .*broken{cause}"):
        open_model("teacher", broken, {}).load_model(torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("settings", [{"image_mean": "x"}, {"size": {"height": 3, "width": 3}}])
def test_a_processor_setting_of_the_wrong_form_shows_before_training(smol, settings):
    with pytest.raises(UserError, match=r"teacher\.processor is .* on a trial image"):
        open_model("teacher", smol, settings)


@pytest.mark.parametrize(
    ("name", "content"),
    [("tokenizer.json", "{}"), ("config.json", '{"model_type": "llava_onevision", "vision_aspect_ratio": 9}')],
)
def test_other_damaged_files(tmp_path, student, name, content):
    Path(copy_checkpoint(student, tmp_path / "broken"), name).write_text(content)
    with pytest.raises(UserError, match=r"student\.model: cannot load .*broken"):
        open_model("student", str(tmp_path / "broken"), {})


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("next_month", "next_month, is not among the causal and image-text-to-text models of the installed"),
        ("vit", "vit, is not among"),
        ("internvl_chat", "named -hf"),
        ("bart", "bart, is an encoder-decoder"),
    ],
)
def test_architectures_that_cannot_be_trained(tmp_path, model_type, cause):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    with pytest.raises(UserError, match=cause):
        open_model("student", str(tmp_path), {})


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_self_teacher_keeps_the_initial_weights_and_copies_only_what_trains(student, rows, lora):
    models = make_models(student, {"student.lora": lora})
    groups = make_groups(models, rows)
    before = models.teachers["teacher"].score(teacher_inputs(groups))
    for weight in models.student.parameters():
        weight.data += weight.requires_grad
    assert torch.equal(models.teachers["teacher"].score(teacher_inputs(groups)), before)
    row = pack([(teacher_prompt_of(group), group.completions) for group in groups])
    assert not torch.allclose(models.student.network(packed=row), before)
    ours = {weight.data_ptr() for weight in models.student.parameters()}
    assert {weight.data_ptr() in ours for weight in models.teachers["teacher"].backbone.parameters()} == {
        lora is not None
    }
