"""Qwen3.5 reads a prompt once, and every completion and later question starts from the right state."""

from pathlib import Path

import pytest
import torch

from opsd.batching.packing import pack
from opsd.config.methods import RolloutSettings
from opsd.models.layers.scan_plan import plan_scans
from opsd.types import Segment
from tests.support import checkpoints
from tests.support.files import read_rows, write_mixed_rows, write_rows
from tests.support.gradients import assert_gradients_match
from tests.support.oracle import completion_logits, load_plain, row_inputs
from tests.support.parts import count_calls, make_groups, make_models, sampled_ids, teacher_inputs

COMPLETIONS = ((5, 6, 7), (8,), (9, 10), tuple(range(20, 90)))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Its last layer is recurrent too, which no published model's is."""
    kinds = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    return checkpoints.qwen3_vl(tmp_path_factory.mktemp("hybrid"), model_type="qwen3_5", text_changes=kinds)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Rows with one image, none, two, and the first one's again. The oracle reads them a token at a time."""
    path = write_mixed_rows(tmp_path_factory.mktemp("rows"))
    mixed_rows = read_rows(path)
    return write_rows(path, [*mixed_rows[:3], mixed_rows[-1]])


def lone_logits(models, plain, rows, teacher=False):
    processor, folder = models.student.network.family.processor, Path(rows).parent
    inputs = [row_inputs(processor, row, folder, teacher) for row in read_rows(rows)]
    return torch.cat([completion_logits(plain, each, ids) for each in inputs for ids in COMPLETIONS])


@pytest.fixture(scope="module")
def oracle(hybrid, rows):
    plain = load_plain(hybrid)
    logits = lone_logits(make_models(hybrid), plain, rows)
    logits.sin().sum().backward()
    return logits.detach(), {name: weight.grad for name, weight in plain.named_parameters()}


@pytest.mark.parametrize(("prefilled", "bundle_tokens"), [(0, 1024), (0, 3), (2, 1024), (4, 1024)])
def test_logits_and_gradients_equal_lone_forwards(hybrid, rows, oracle, monkeypatch, prefilled, bundle_tokens):
    """The last row has the first one's image, so it branches off inside a prompt that is packed or prefilled."""
    monkeypatch.setattr("opsd.models.layers.recurrence.BUNDLE_TOKENS", bundle_tokens)
    models = make_models(hybrid, {"student.freeze": [], "train.activation_checkpointing": True})
    backbone, prompts = models.student.network, [group.student for group in make_groups(models, rows)]
    packed = pack(
        [(each, COMPLETIONS) for each in prompts], backbone.prefill(prompts[:prefilled]) if prefilled else None
    )
    assert packed.segments[3].prefix_length >= prompts[3].image_prefix.length > 0
    logits = backbone(packed=packed) @ backbone.head.weight.T
    torch.testing.assert_close(logits.double(), oracle[0], rtol=0, atol=1e-4)
    logits.sin().sum().backward()
    assert_gradients_match({name: weight.grad for name, weight in models.exported.named_parameters()}, oracle[1])


def test_a_prompt_is_read_once_for_its_whole_group(hybrid, rows):
    models = make_models(hybrid)
    group = make_groups(models, rows)[0]
    calls = count_calls(models.student.network.decoder.get_input_embeddings())
    settings = RolloutSettings(samples_per_prompt=4, max_new_tokens=2, min_new_tokens=2)
    (samples,) = sampled_ids(models.rollout_engine, [group.student], [range(4)], settings)
    models.student.network(packed=pack([(group.student, samples)]))
    assert [len(ids) for (ids,), _ in calls] == [len(group.student), 4, len(group.student) + 4]


def test_a_teacher_keeps_the_states_at_the_end_of_an_image(hybrid, rows):
    models = make_models(hybrid, {"teacher.prefix_cache_mb": 1})
    groups, calls = make_groups(models, rows, COMPLETIONS), count_calls(models.teachers["teacher"].backbone.decoder)
    first = models.teachers["teacher"].score(teacher_inputs(groups))
    calls.clear()
    assert torch.equal(models.teachers["teacher"].score(teacher_inputs(groups)), first) and len(calls) == 1
    with torch.no_grad():
        expected = lone_logits(models, load_plain(hybrid), rows, teacher=True)
    torch.testing.assert_close(models.teachers["teacher"].head.logits(first).double(), expected, rtol=0, atol=1e-4)


def test_recurrent_states_count_against_the_cache(hybrid, rows):
    models = make_models(hybrid)
    backbone, prompt = models.student.network, make_groups(models, rows)[1].student
    assert backbone.family.recurrent_state_tokens == (2 * 4 * 8 * 8 * 4) // (2 * 2 * 8 * 2)
    calls = count_calls(backbone.decoder.get_input_embeddings())
    for limit in (4 * 32 - 1, 4 * 32 + 64 * 3):  # states may take half of it
        settings = RolloutSettings(samples_per_prompt=2, min_new_tokens=2, max_new_tokens=2, max_cache_tokens=limit)
        models.rollout_engine.sample([prompt], [[0, 1]], settings)
    assert [len(ids) for (ids,), _ in calls] == [len(prompt), 1, 1, len(prompt), 2]


@pytest.mark.parametrize(("samples", "most_scans"), [(1, 3), (4, 10)])
def test_many_short_prompts_take_few_scans(samples, most_scans):
    """A prompt that several completions follow shares a scan only with those of its length. There are 8 lengths."""
    segments = [Segment(20 + number % 8, (4,) * samples) for number in range(64)]
    tokens = sum(segment.prompt + sum(segment.completions) for segment in segments)
    plan = plan_scans(segments, cached_prompts=0, record=False, bundle_tokens=1024)
    assert len(plan.bundles) <= most_scans
    assert (
        plan.bundled_tokens[plan.output_indices].tolist() == list(range(tokens))
        and len(plan.bundled_tokens) <= 4 / 3 * tokens
    )
