"""Which path a model takes, and that the plain one gives the model's own numbers."""

from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import GraniteForCausalLM

from opsd.batching.packing import pack
from opsd.config.methods import RolloutSettings
from opsd.errors import UserError
from opsd.holders import open_model
from opsd.models.backbones.packed import PackedBackbone
from opsd.models.backbones.plain import PlainBackbone
from opsd.models.families.qwen3_5 import Hybrid
from opsd.models.families.qwen3_vl import Qwen3VL
from tests.support import architectures, checkpoints
from tests.support.families import BUILDERS, assert_greedy_samples_follow_lone_forwards
from tests.support.files import read_rows, write_rows_for
from tests.support.oracle import completion_logits, load_plain, row_inputs
from tests.support.parts import completion_ids, count_calls, make_groups, make_models, teacher_inputs

LONGROPE = {"rope_type": "longrope", "rope_theta": 100, "original_max_position_embeddings": 1024}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
WINDOW = {"use_sliding_window": True, "sliding_window": 900, "layer_types": ["full_attention", "sliding_attention"]}


def assert_gives_its_own_logits(checkpoint, models, rows):
    """Compare the first three rows with lone forwards. In a model that takes images, they have one, none and two."""
    backbone = models.student.network
    plain = load_plain(checkpoint)
    groups = make_groups(models, rows)[:3]
    expected = []
    with torch.no_grad():
        for row, group in zip(read_rows(rows)[:3], groups, strict=True):
            inputs = row_inputs(backbone.family.processor, row, Path(rows).parent)
            expected += [completion_logits(plain, inputs, ids) for ids in completion_ids(group)]
        found = backbone.head.logits(backbone(packed=pack([(group.student, group.completions) for group in groups])))
    torch.testing.assert_close(found.double(), torch.cat(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (checkpoints.gemma3, "no packed path for this gemma3 model"),
        (partial(checkpoints.text_model, model_type="mistral", sliding_window=900), "has sliding_attention layers"),
        (partial(checkpoints.llava_onevision, text_changes=WINDOW), "has sliding_attention layers"),
        (partial(checkpoints.llava_onevision, text_changes={"model_type": "granite"}), "decoder, of type granite"),
        (partial(checkpoints.text_model, rope_parameters=LONGROPE), "longrope"),
        (partial(checkpoints.internvl, vision_feature_layer=[-1]), "this internvl model"),
    ],
)
def test_what_a_short_trial_could_miss_is_known_from_the_config(tmp_path, build, reason):
    assert reason in open_model("student", build(tmp_path), {}).family.why_plain


@pytest.mark.parametrize(
    ("name", "owner", "method", "fault"),
    [
        ("qwen3_5", Hybrid, "adapt_decoder", lambda *_: None),
        ("qwen3_vl", Qwen3VL, "insert_features", lambda _, text, at, each: (text.index_copy(0, at, each[:, :32]), {})),
    ],
    ids=["a state that leaks", "features left out"],
)
def test_a_packed_path_that_is_wrong_falls_back(tmp_path, rows, monkeypatch, caplog, name, owner, method, fault):
    checkpoint = BUILDERS[name][0](tmp_path)
    assert isinstance(make_models(checkpoint).student.network, PackedBackbone) and "plain" not in caplog.text
    monkeypatch.setattr(owner, method, fault)
    models = make_models(checkpoint)
    assert all(isinstance(each, PlainBackbone) for each in models.backbones)
    (said,) = (message for message in caplog.messages if "plain path" in message)
    assert said.startswith("The student and the teacher take") and "packed logits are" in said
    assert_gives_its_own_logits(checkpoint, models, rows)


@pytest.mark.parametrize(
    ("name", "head"), [("gemma2", (1, 2)), ("granite", (0.25, None)), ("cohere", (0.3, None)), ("phi", (1, None))]
)
def test_a_head_with_a_cap_a_scale_or_a_bias(tmp_path, name, head):
    checkpoint, rows = architectures.text(tmp_path / "model", name), write_rows_for((), tmp_path)
    models = make_models(checkpoint)
    assert (models.teachers["teacher"].head.scale, models.teachers["teacher"].head.cap) == pytest.approx(head)
    assert_gives_its_own_logits(checkpoint, models, rows)


def test_a_head_that_does_more_is_refused(tmp_path, monkeypatch):
    checkpoint, forward = architectures.text(tmp_path, "granite"), GraniteForCausalLM.forward

    def clamped(model, *arguments, **named):
        output = forward(model, *arguments, **named)
        output.logits = output.logits.clamp(min=-3)
        return output

    monkeypatch.setattr(GraniteForCausalLM, "forward", clamped)
    with pytest.raises(UserError, match=r"student\.model: cannot run .* of type granite: it changes its head's output"):
        make_models(checkpoint)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_reads_ahead_is_refused(tmp_path, dtype):
    with pytest.raises(UserError, match="of type paligemma: its logits depend on later tokens"):
        make_models(architectures.BUILDERS["paligemma"](tmp_path), {"student.dtype": dtype})


@pytest.mark.parametrize(("name", "fed"), [("olmo2", [(1, None), (3, 1)]), ("minimax", [(1, None), (1, 1)] * 3)])
def test_a_group_shares_its_prompt_where_the_cache_can_branch(tmp_path, name, fed):
    checkpoint, rows = architectures.text(tmp_path / "model", name), write_rows_for((), tmp_path)
    models = make_models(checkpoint, {"train.activation_checkpointing": True})
    prompt, calls = make_groups(models, rows)[0].student, count_calls(models.exported.get_input_embeddings())
    models.rollout_engine.sample(
        [prompt], [[0, 1, 2]], RolloutSettings(samples_per_prompt=3, min_new_tokens=2, max_new_tokens=2)
    )
    assert [ids.shape for (ids,), _ in calls] == [(rows, tokens or len(prompt)) for rows, tokens in fed]
    assert_greedy_samples_follow_lone_forwards(checkpoint, rows)


def test_activation_checkpointing_turns_no_dropout_on(tmp_path):
    models = make_models(architectures.text(tmp_path / "model", "opt"), {"train.activation_checkpointing": True})
    group = make_groups(models, write_rows_for((), tmp_path))[1]
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            hidden = models.student.network(packed=pack([(group.student, group.completions)]))
        assert torch.equal(hidden, models.teachers["teacher"].score(teacher_inputs([group])))


@pytest.mark.parametrize(("name", "projector"), [("glm4v", "visual.merger"), ("llava_next", "multi_modal_projector")])
def test_freezing_finds_an_unknown_models_tower_and_projector(tmp_path, name, projector):
    checkpoint = architectures.BUILDERS[name](tmp_path)

    def trained(*freeze):
        model = make_models(checkpoint, {"student.freeze": freeze}).exported
        return {name for name, weight in model.named_parameters() if weight.requires_grad}

    everything = trained()
    language = {name for name in everything if "language_model" in name or "lm_head" in name}
    assert trained("vision_tower", "projector") == language
    assert trained("vision_tower") - language == {name for name in everything if projector in name or "newline" in name}


def test_a_prompt_that_the_model_itself_refuses(tmp_path):
    models = make_models(architectures.BUILDERS["glm4v"](tmp_path / "model"))
    groups = make_groups(models, write_rows_for(("image", "frames"), tmp_path))
    assert models.teachers["teacher"].score(teacher_inputs(groups[:3])).shape == (27, 32)  # an image or a video
    with pytest.raises(UserError, match="the model's own forward fails: Image features and image tokens do not match"):
        models.teachers["teacher"].score(teacher_inputs(groups[3:4]))
