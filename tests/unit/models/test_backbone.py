from dataclasses import replace

import pytest
import torch

from opsd.batching.packing import pack
from opsd.batching.plan import balance, prefill_batches
from opsd.models.encoding import encode_views
from opsd.models.families.packed import PackedFamily
from tests.support import checkpoints
from tests.support.files import write_picture, write_rows
from tests.support.oracle import chat_inputs, completion_logits, load_plain
from tests.support.parts import (
    completion_ids,
    count_calls,
    make_groups,
    make_models,
    read_examples,
    teacher_inputs,
    teacher_prompt_of,
)


def test_a_packed_teacher_equals_lone_forwards(student, teacher, rows):
    models = make_models(student, {"teacher.model": teacher})
    # A fault in packing fails the trial at loading, and the plain path would then pass this test.
    assert models.teachers["teacher"].backbone.capabilities.packs_samples
    groups = make_groups(models, rows)
    plain = load_plain(teacher)
    expected = []
    for group in groups:
        view = group.example.teacher
        paths = [image.path for image in view.images]
        inputs = chat_inputs(models.teachers["teacher"].backbone.family.processor, view.messages[0].text, paths)
        assert torch.equal(teacher_prompt_of(group).ids, inputs["input_ids"][0])
        expected += [completion_logits(plain, inputs, ids)[:, :272] for ids in completion_ids(group)]
    found = models.teachers["teacher"].score(teacher_inputs(groups)) @ models.teachers["teacher"].head.weight.T
    torch.testing.assert_close(found.double(), torch.cat(expected), rtol=0, atol=1e-4)


def test_a_prompt_refuses_features_that_do_not_fit_its_placeholders(student, rows):
    prompt = make_groups(make_models(student), rows)[2].student
    with pytest.raises(ValueError, match="34 image placeholders for 17 features"):
        replace(prompt, images=prompt.images[:1])


def test_the_decoder_reads_each_prompt_and_each_image_prefix_once_and_no_padding(student, rows):
    models = make_models(student)
    groups, calls = make_groups(models, rows), count_calls(models.teachers["teacher"].backbone.decoder)
    models.teachers["teacher"].score(teacher_inputs(groups))
    ((_, arguments),) = calls
    shared = teacher_prompt_of(groups[6]).image_prefix.length  # the first and the last row have one image
    assert shared > 100
    unshared_tokens = sum(len(teacher_prompt_of(group)) + 2 + 0 + 4 for group in groups)
    assert arguments["inputs_embeds"].shape[:2] == (1, unshared_tokens - shared)


def test_a_trained_tower_sees_a_repeated_image_once(student, rows):
    models = make_models(student, {"student.freeze": []})
    first, *_, last = make_groups(models, rows)
    calls = count_calls(models.student.network.tower)
    models.student.network(packed=pack([(first.student, first.completions), (last.student, last.completions)]))
    assert [len(tiles) for (tiles,), _ in calls] == [len(first.student.images[0].tiles)]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_activation_checkpointing_runs_layers_again_in_the_backward_pass(student, rows, checkpointing):
    models = make_models(student, {"train.activation_checkpointing": checkpointing})
    backbone, (group, *_) = models.student.network, make_groups(models, rows)
    calls = count_calls(backbone.decoder.layers[0].self_attn)
    backbone(packed=pack([(group.student, group.completions)])).sum().backward()
    assert len(calls) == 1 + checkpointing


@pytest.mark.parametrize("layer", [-2, [0, -1]])
def test_other_feature_layers(tmp_path, rows, layer):
    path = checkpoints.llava_onevision(tmp_path, vision_feature_layer=layer)
    models = make_models(path, {"student.freeze": []})
    group = make_groups(models, rows)[0]
    inputs = chat_inputs(
        models.student.network.family.processor, "Which is tallest?", [group.example.student.images[0].path]
    )
    logits = models.student.network(packed=pack([(group.student, [(5, 6)])])) @ models.student.head.weight.T
    torch.testing.assert_close(logits.double(), completion_logits(load_plain(path), inputs, (5, 6)), rtol=0, atol=1e-4)
    logits.sum().backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in models.student.parameters())


@pytest.mark.parametrize("known", [True, False])
def test_the_last_layers_mlp_runs_where_it_is_read_unless_the_layer_is_unknown(teacher, rows, monkeypatch, known):
    if not known:
        monkeypatch.setattr(PackedFamily, "has_llama_layers", False)
    models = make_models(teacher)
    group, calls = make_groups(models, rows)[0], count_calls(models.teachers["teacher"].backbone.decoder.layers[-1].mlp)
    logits = models.teachers["teacher"].score(teacher_inputs([group])) @ models.teachers["teacher"].head.weight.T
    assert [states.shape[1] for (states,), _ in calls] == [9 if known else len(teacher_prompt_of(group)) + 6]
    view, plain = group.example.teacher, load_plain(teacher)
    inputs = chat_inputs(
        models.teachers["teacher"].backbone.family.processor, view.messages[0].text, [view.images[0].path]
    )
    expected = torch.cat([completion_logits(plain, inputs, ids) for ids in completion_ids(group)])
    torch.testing.assert_close(logits.double(), expected, rtol=0, atol=1e-4)


def test_only_the_same_text_and_pixels_make_the_same_image_prefix(tmp_path, student):
    first, copy, other = (write_picture(tmp_path / f"{n}.png", 50, 40, seed=seed) for n, seed in enumerate((0, 0, 1)))
    system = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A?"}]
    shown = [("A?", first), ("And B?", copy), ("A?", other), (system, first)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "images": [image]} for prompt, image in shown])
    prompts = [group.student for group in make_groups(make_models(student), rows)]
    segments = pack([(prompt, ()) for prompt in prompts]).segments
    assert [segment.prefix_length for segment in segments] == [0, prompts[0].image_prefix.length, 0, 0]
    budget = len(prompts[3]) + 30
    assert prefill_batches(prompts[::-1], budget) == [[prompts[3]], [prompts[1], prompts[0]], [prompts[2]]]


def test_a_rank_with_one_long_prompt_gets_fewer_tokens_than_one_with_short_prompts(student):
    cost = make_models(student).student.network.family.decoder_flops
    weights = 32 * (32 + 16 + 16 + 32 + 3 * 64)  # of a layer's attention and MLP
    assert cost(100) == 2 * 2 * (100 * weights + 2 * 32 * 100 * 100 // 2)
    assert balance([4000, *[1000] * 8], cost, 2) == [[4000], [1000] * 8]


def test_both_sides_hold_equal_tiles_once(student, rows):
    family, examples = make_models(student).student.network.family, read_examples(rows)
    ours, theirs = encode_views([(family, examples[0].student), (family, examples[0].teacher)])
    assert ours.images[0].tiles is theirs.images[0].tiles and len(ours) < len(theirs)
    ours, theirs = encode_views([(family, examples[3].student), (family, examples[3].teacher)])
    assert len(ours.images[0].tiles) > len(theirs.images[0].tiles)  # one file, tiled only where it is alone
