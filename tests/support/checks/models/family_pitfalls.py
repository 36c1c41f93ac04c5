"""Checks that rule out, for one family, the faults that users have met in other trainers."""

from dataclasses import replace

import pytest
import torch

from opsd.batching.plan import balance
from opsd.checkpoints.hugging_face import write_model
from opsd.config.methods import RolloutSettings
from opsd.errors import UserError
from opsd.holders import open_model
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
from tests.support.parts import (
    ShapeLog,
    completion_ids,
    count_calls,
    make_group,
    make_groups,
    make_models,
    sampled_ids,
    student_loss,
    teacher_inputs,
)

HEAD_WIDTH = 272  # of every tiny checkpoint
TOKENS_PER_GROUP = 9  # in the completions that `make_groups` gives


def sample(engine, groups, **settings):
    """Draw two short samples of each group, from seeds that follow its row."""
    seeds = [[int(group.example.id[1:]), 100] for group in groups]
    rollout = RolloutSettings(max_new_tokens=6, samples_per_prompt=2, **settings)
    return sampled_ids(engine, [group.student for group in groups], seeds, rollout)


def divergence_by_token(models, groups):
    _, stats = student_loss(models, groups)
    return stats.divergence


def assert_changing_one_image_changes_only_its_row(family, folder):
    pictures = iter(write_picture(folder / f"{n}.png", 30 + 11 * n, 90 - 7 * n) for n in range(9))
    rows = [{"prompt": "Why?", "images": [next(pictures) for _ in range(n % 3)]} for n in range(10)]
    path = write_rows(folder / "rows.jsonl", rows)
    models = make_models(family.student)

    def states_by_line():
        states = {}
        for part in balance(make_groups(models, path), lambda group: group.tokens, 4):
            lines = [group.example.id for group in part]
            states.update(
                zip(lines, models.teachers["teacher"].score(teacher_inputs(part)).split(TOKENS_PER_GROUP), strict=True)
            )
        return states

    before = states_by_line()
    write_picture(folder / read_rows(path)[5]["images"][1], 85, 55, seed=1)
    after = states_by_line()
    assert sorted(before) == list(range(1, 11))
    assert [line for line in before if not torch.allclose(before[line], after[line], atol=1e-5)] == [6]


def assert_barred_ids_are_never_sampled(family):
    """The head gives huge logits to the placeholders, and to the ids past the tokenizer."""
    models = make_models(family.student)
    opened = models.student.network.family
    barred = [*opened.placeholder_ids, *range(len(opened.tokenizer), HEAD_WIDTH)]
    assert not family.modalities or opened.config.image_token_id in barred

    sampler = models.rollout_engine.sampler
    head = replace(sampler.head, bias=torch.zeros(HEAD_WIDTH).index_fill(0, torch.tensor(barred), 1e4))
    engine = replace(models.rollout_engine, sampler=replace(sampler, head=head))
    samples = sample(engine, make_groups(models, family.rows))
    assert not {token for group in samples for ids in group for token in ids} & set(barred)


def assert_generation_config_and_checkpointing_leave_sampling_alone(family, folder):
    narrow = copy_checkpoint(family.teacher, folder / "narrow")
    with edited_json(f"{narrow}/generation_config.json") as generation:
        generation.update(top_k=1, repetition_penalty=5.0, num_beams=2, cache_implementation="static", use_cache=False)
    models = make_models(narrow, {"train.activation_checkpointing": True})
    groups = make_groups(models, family.rows)[:1]
    expected = sample(make_models(family.teacher).rollout_engine, groups, min_new_tokens=6)

    calls = count_calls(models.exported.get_input_embeddings())
    assert sample(models.rollout_engine, groups, min_new_tokens=6) == expected
    assert [ids.numel() for (ids,), _ in calls] == [len(groups[0].student), *[2] * 5]


def assert_a_row_does_not_depend_on_other_rows(family):
    """Sampling with images leaves rotary offsets in a model, by which the next row could be numbered."""
    models = make_models(family.student, {"teacher.model": family.teacher})
    groups = make_groups(models, family.rows)
    text_row = groups[1:2]
    samples = sample(models.rollout_engine, text_row)
    divergence = divergence_by_token(models, text_row)

    assert sample(models.rollout_engine, groups)[1:2] == samples
    assert sample(models.rollout_engine, text_row) == samples
    assert torch.equal(divergence_by_token(models, text_row), divergence)
    beside_others = divergence_by_token(models, groups).split(TOKENS_PER_GROUP)[1]
    torch.testing.assert_close(beside_others, divergence, rtol=1e-4, atol=1e-6)


def assert_the_same_model_and_prompt_give_no_loss(family):
    models = make_models(family.student, {"train.activation_checkpointing": True})
    groups = []
    for group in make_groups(models, family.rows):
        groups.append(make_group(group.example, group.student, group.student, completion_ids(group)))
    loss, _ = student_loss(models, groups)
    loss.backward()
    assert loss == 0
    assert not any(weight.grad.any() for weight in models.student.parameters() if weight.requires_grad)


def assert_an_eos_that_is_also_the_pad_id_is_trained(family, folder):
    padded = copy_checkpoint(family.student, folder / "padded")
    with edited_json(f"{padded}/tokenizer_config.json") as tokenizer:
        tokenizer["pad_token"] = tokenizer["eos_token"]
    with edited_json(f"{padded}/generation_config.json") as generation:
        generation["pad_token_id"] = EOS

    def samples_and_divergence(checkpoint):
        models = make_models(checkpoint, {"teacher.model": family.teacher})
        groups = make_groups(models, family.rows, completions=((5, EOS), (EOS,)))[:3]  # the prompts hold that id too
        return sample(models.rollout_engine, groups), divergence_by_token(models, groups).tolist()

    samples, divergence = samples_and_divergence(padded)
    assert (samples, divergence) == samples_and_divergence(family.student)
    assert len(divergence) == 3 * 3
    assert min(divergence) > 0


def assert_heads_may_differ_in_width_and_a_prompt_gets_no_logits(family, folder):
    def widened(checkpoint, width):
        model = load_plain(checkpoint, torch.float32)
        model.resize_token_embeddings(width, mean_resizing=False)
        copy = copy_checkpoint(checkpoint, folder / str(width))
        model.save_pretrained(copy)
        return copy

    models = make_models(widened(family.student, 15200), {"teacher.model": widened(family.teacher, 15328)})
    groups = make_groups(models, family.rows)[:1]
    with ShapeLog() as seen:
        sample(models.rollout_engine, groups)
        loss, _ = student_loss(models, groups)
        loss.backward()
    assert 0 < loss < torch.inf
    assert len(groups[0].student) > 32
    beside_a_head = {size for shape in seen.shapes if {15200, 15328} & set(shape) for size in shape}
    assert beside_a_head <= {15200, 15328, 32, *range(1, TOKENS_PER_GROUP + 1)}


def assert_the_head_survives_when_the_tying_flags_disagree(family, folder, separate_head):
    start = copy_checkpoint(family.student, folder / "start")
    with edited_json(f"{start}/config.json") as config:
        config.get("text_config", {})["tie_word_embeddings"] = False
        config["tie_word_embeddings"] = True
    with edited_weights(start) as weights:
        head = weights[key_ending(weights, "embed_tokens.weight")]
        name = next((key for key in weights if key.endswith("lm_head.weight")), "lm_head.weight")
        weights.pop(name, None)
        if separate_head:
            head = head.flip(0)
            weights[name] = head

    models = make_models(start)
    write_model(models.exported, open_model("student", start, {}), folder / "final", merge_lora=False)
    final = load_plain(folder / "final", torch.float32)
    assert torch.equal(models.student.head.weight, head)
    assert torch.equal(final.lm_head.weight, head)
    assert (final.lm_head.weight is final.get_input_embeddings().weight) != separate_head


def assert_a_missing_weight_is_fatal(family, folder):
    broken = copy_checkpoint(family.student, folder / "broken")
    with edited_weights(broken) as weights:
        del weights[next(key for key in weights if key.endswith("layers.1.input_layernorm.weight"))]
    with pytest.raises(UserError, match=r"1 weight\(s\) are missing .*input_layernorm"):
        make_models(broken)
