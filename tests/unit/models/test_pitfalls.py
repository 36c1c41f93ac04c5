"""Faults that users have met in other trainers, ruled out for every family."""

from dataclasses import replace

import pytest
import torch

from opsd.batching.plan import balance
from opsd.checkpoints.hugging_face import write_model
from opsd.config.methods import RolloutSettings
from opsd.errors import UserError
from opsd.models.loading.pretrained import PretrainedModel
from tests.support.checkpoints import EOS
from tests.support.files import (
    copy_checkpoint,
    edited_json,
    edited_weights,
    key_ending,
    read_rows,
    write_picture,
    write_rows,
)
from tests.support.oracle import load_plain
from tests.support.parts import ShapeLog, count_calls, make_groups, make_models, student_loss


def sample(engine, groups, **settings):
    seeds = [[int(group.example.id[1:]), 100] for group in groups]
    rollout = RolloutSettings(max_new_tokens=6, samples_per_prompt=2, **settings)
    return engine.sample([group.student for group in groups], seeds, rollout)


def test_changing_one_image_changes_only_its_row(tmp_path, family):
    if not family.takes:
        pytest.skip("it takes no images")
    pictures = iter(write_picture(tmp_path / f"{n}.png", 30 + 11 * n, 90 - 7 * n) for n in range(9))
    rows = [{"prompt": "Why?", "images": [next(pictures) for _ in range(n % 3)]} for n in range(10)]
    path, models = write_rows(tmp_path / "rows.jsonl", rows), make_models(family.student)

    def scores():
        parts = balance(make_groups(models, path), lambda group: group.tokens, 4)
        scored = [zip(part, models.teachers["teacher"].score(part).split(9), strict=True) for part in parts]
        return {group.example.id: states for part in scored for group, states in part}

    before = scores()
    write_picture(tmp_path / read_rows(path)[5]["images"][1], 85, 55, seed=1)
    after = scores()
    assert sorted(before) == list(range(1, 11))
    assert [line for line in before if not torch.allclose(before[line], after[line], atol=1e-5)] == [6]


def test_placeholders_and_ids_past_the_tokenizer_are_never_sampled(family):
    models = make_models(family.student)
    engine, opened = models.rollout_engine, models.student.network.family
    barred = [*opened.placeholder_ids, *range(len(opened.tokenizer), 272)]
    assert not family.takes or opened.config.image_token_id in barred
    head = replace(engine.sampler.head, bias=torch.zeros(272).index_fill(0, torch.tensor(barred), 1e4))
    samples = sample(replace(engine, sampler=replace(engine.sampler, head=head)), make_groups(models, family.rows))
    assert not {token for group in samples for ids in group for token in ids} & set(barred)


def test_neither_a_generation_config_nor_activation_checkpointing_changes_the_samples_or_the_cache(tmp_path, family):
    narrow = copy_checkpoint(family.teacher, tmp_path / "narrow")
    with edited_json(f"{narrow}/generation_config.json") as generation:
        generation.update(top_k=1, repetition_penalty=5.0, num_beams=2, cache_implementation="static", use_cache=False)
    plain, models = make_models(family.teacher), make_models(narrow, {"train.activation_checkpointing": True})
    groups, calls = make_groups(models, family.rows)[:1], count_calls(models.exported.get_input_embeddings())
    assert sample(models.rollout_engine, groups, min_new_tokens=6) == sample(
        plain.rollout_engine, groups, min_new_tokens=6
    )
    assert [ids.numel() for (ids,), _ in calls] == [len(groups[0].student), *[2] * 5]


def test_a_row_has_the_same_samples_and_loss_alone_and_after_and_beside_longer_ones(family):
    """Sampling with images leaves rotary offsets in a model, by which the next row could be numbered."""
    models = make_models(family.student, {"teacher.model": family.teacher})
    groups = make_groups(models, family.rows)
    alone, (_, stats) = sample(models.rollout_engine, groups[1:2]), student_loss(models, groups[1:2])
    assert sample(models.rollout_engine, groups)[1:2] == alone == sample(models.rollout_engine, groups[1:2])
    assert torch.equal(student_loss(models, groups[1:2])[1].divergence, stats.divergence)
    torch.testing.assert_close(student_loss(models, groups)[1].divergence[9:18], stats.divergence, rtol=1e-4, atol=1e-6)


def test_the_same_model_and_prompt_give_exactly_no_loss(family):
    models = make_models(family.student, {"train.activation_checkpointing": True})
    loss, _ = student_loss(
        models, [replace(group, teacher=group.student) for group in make_groups(models, family.rows)]
    )
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in models.student.parameters() if weight.requires_grad)


def test_the_first_eos_is_trained_when_it_is_also_the_pad_id(tmp_path, family):
    padded = copy_checkpoint(family.student, tmp_path / "padded")
    with edited_json(f"{padded}/tokenizer_config.json") as tokenizer:
        tokenizer["pad_token"] = tokenizer["eos_token"]
    with edited_json(f"{padded}/generation_config.json") as generation:
        generation["pad_token_id"] = EOS
    found = []
    for checkpoint in (family.student, padded):  # the prompts hold that id too
        models = make_models(checkpoint, {"teacher.model": family.teacher})
        groups = make_groups(models, family.rows, completions=((5, EOS), (EOS,)))
        found.append((sample(models.rollout_engine, groups), student_loss(models, groups)[1].divergence.tolist()))
    assert found[0] == found[1] and len(found[1][1]) == 7 * 3 and min(found[1][1]) > 0


def test_heads_of_different_widths_and_no_logits_for_a_prompt(tmp_path, family):
    def widened(checkpoint, width):
        model = load_plain(checkpoint, torch.float32)
        model.resize_token_embeddings(width, mean_resizing=False)
        model.save_pretrained(folder := copy_checkpoint(checkpoint, tmp_path / str(width)))
        return folder

    models = make_models(widened(family.student, 15200), {"teacher.model": widened(family.teacher, 15328)})
    groups = make_groups(models, family.rows)[:1]
    with ShapeLog() as seen:
        sample(models.rollout_engine, groups)
        loss, _ = student_loss(models, groups)
        loss.backward()
    assert 0 < loss < torch.inf and len(groups[0].student) > 32
    assert {size for shape in seen.shapes if {15200, 15328} & {*shape} for size in shape} <= {15200, 15328, 32, 9, 1}


@pytest.mark.parametrize("own_head", [False, True])
def test_the_head_survives_when_the_tying_flags_disagree(tmp_path, family, own_head):
    start = copy_checkpoint(family.student, tmp_path / "start")
    with edited_json(f"{start}/config.json") as config:
        config.get("text_config", {})["tie_word_embeddings"], config["tie_word_embeddings"] = False, True
    with edited_weights(start) as weights:
        head = weights[key_ending(weights, "embed_tokens.weight")]
        name = next((key for key in weights if key.endswith("lm_head.weight")), "lm_head.weight")
        weights.pop(name, None)
        if own_head:
            head = weights[name] = head.flip(0)
    models = make_models(start)
    write_model(models.exported, PretrainedModel.open("student", start, {}), tmp_path / "final", merge_lora=False)
    final = load_plain(tmp_path / "final", torch.float32)
    assert torch.equal(models.student.head.weight, head) and torch.equal(final.lm_head.weight, head)
    assert (final.lm_head.weight is final.get_input_embeddings().weight) != own_head


def test_a_missing_weight_is_fatal(tmp_path, family):
    with edited_weights(broken := copy_checkpoint(family.student, tmp_path / "broken")) as weights:
        del weights[next(key for key in weights if key.endswith("layers.1.input_layernorm.weight"))]
    with pytest.raises(UserError, match=r"1 weight\(s\) are missing .*input_layernorm"):
        make_models(broken)
