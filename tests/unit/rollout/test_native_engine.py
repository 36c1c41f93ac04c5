from dataclasses import replace

import pytest
import torch

from opsd.config.methods import RolloutSettings
from opsd.rollout.noise import sample_seed
from opsd.rollout.sampler import Sampler
from tests.support.checkpoints import EOS, IMAGE, VIDEO
from tests.support.draws import naive_draw
from tests.support.oracle import chat_inputs, completion_logits, load_plain
from tests.support.parts import count_calls, make_groups, make_models, sampled_ids


def sample(rollout_engine, groups, **settings):
    settings = RolloutSettings(**{"max_new_tokens": 10, "samples_per_prompt": 3} | settings)
    seeds = [[sample_seed(0, 1, g.example.id, 0, n) for n in range(settings.samples_per_prompt)] for g in groups]
    return sampled_ids(rollout_engine, [group.student for group in groups], seeds, settings)


def plain_inputs(models, group):
    view, processor = group.example.student, models.student.network.family.processor
    return chat_inputs(processor, view.messages[0].text, [image.path for image in view.images])


def assert_greedy_equals_generate(checkpoint, rows):
    models, plain = make_models(checkpoint), load_plain(checkpoint, torch.float32)
    groups, vocabulary = make_groups(models, rows), models.vocabulary
    barred = [*vocabulary.placeholder_ids, *range(vocabulary.width, 272)]
    for group, completions in zip(groups, sample(models.rollout_engine, groups, temperature=0), strict=True):
        ids = plain.generate(**plain_inputs(models, group), max_new_tokens=10, do_sample=False, suppress_tokens=barred)
        assert set(completions) == {tuple(ids[0, len(group.student) :].tolist())}


@pytest.fixture(scope="module")
def models(teacher):
    """Tests share these, so none may leave them changed. This checkpoint has one stop id, so its samples are long."""
    return make_models(teacher)


@pytest.fixture(scope="module")
def groups(models, rows):
    return make_groups(models, rows)


def test_greedy_llava_equals_generate(student, rows):
    assert_greedy_equals_generate(student, rows)


@pytest.mark.parametrize("smol", ["SmolVLM"], indirect=True)
def test_greedy_smolvlm_equals_generate(smol, rows):
    assert_greedy_equals_generate(smol, rows)


@torch.no_grad()
def test_cached_group_sampling_equals_drawing_from_lone_forwards(teacher, models, groups):
    plain = load_plain(teacher)
    for group, completions in zip(groups, sample(models.rollout_engine, groups, temperature=0.8), strict=True):
        inputs = plain_inputs(models, group)
        assert len(set(completions)) == 3
        for index, completion in enumerate(completions):
            logits = completion_logits(plain, inputs, completion)[:, :261] / 0.8
            logits[:, [IMAGE, VIDEO]] = -torch.inf
            seed = sample_seed(0, 1, group.example.id, 0, index)
            assert tuple(naive_draw(row, seed, position) for position, row in enumerate(logits)) == completion


def test_a_row_samples_the_same_alone_and_beside_longer_ones(student, rows):
    models = make_models(student)
    groups = make_groups(models, rows)
    assert sample(models.rollout_engine, groups) == [sample(models.rollout_engine, [group])[0] for group in groups]


def test_activation_checkpointing_changes_no_sample_and_the_prompts_are_still_read_once(teacher, models, groups):
    checkpointed = make_models(teacher, {"train.activation_checkpointing": True})
    calls = count_calls(checkpointed.student.network.decoder)
    expected = sample(models.rollout_engine, groups, min_new_tokens=10)
    assert sample(checkpointed.rollout_engine, groups, min_new_tokens=10) == expected
    fed = [tuple(arguments["inputs_embeds"].shape[:2]) for _, arguments in calls]
    shared = groups[6].student.image_prefix.length  # the first and the last row have one image
    assert fed == [(1, sum(len(group.student) for group in groups) - shared)]


class PositiveStatesSampler(Sampler):
    def choose(self, hidden, plan, step):
        return super().choose(hidden.abs(), plan, step)


def favouring(rollout_engine, tokens):
    """Return an engine that gives the tokens huge logits, whatever the prompt."""
    sampler = rollout_engine.sampler
    head = sampler.head.map(lambda weight: weight.detach().clone())
    head.weight[tokens] = 100
    return replace(rollout_engine, sampler=PositiveStatesSampler(head, sampler.vocabulary, sampler.tokenizer))


@pytest.mark.parametrize("temperature", [0, 1, 50])
def test_placeholders_and_ids_past_the_tokenizer_are_never_sampled(models, groups, temperature):
    barred = [IMAGE, VIDEO, 261, 287]
    samples = sample(favouring(models.rollout_engine, barred), groups, temperature=temperature)
    assert not {token for group in samples for ids in group for token in ids} & set(barred)


@pytest.mark.parametrize("least", [0, 4])
def test_the_eos_waits_for_min_new_tokens_and_ends_the_completion(models, groups, least):
    samples = sample(favouring(models.rollout_engine, [EOS]), groups, min_new_tokens=least)
    assert {(len(ids), ids.index(EOS)) for group in samples for ids in group} == {(least + 1, least)}


def test_a_top_k_of_one_is_greedy_and_a_stop_string_ends_a_completion_with_its_last_token(models, groups):
    decode = models.student.network.family.tokenizer.decode
    assert sample(models.rollout_engine, groups, top_k=1) == sample(models.rollout_engine, groups, temperature=0)
    free = [ids for group in sample(models.rollout_engine, groups, max_new_tokens=30) for ids in group]
    stops = sorted(
        {text[at : at + 2] for text in map(decode, free[:4]) for at in (3, 9) if text[at : at + 2].isascii()} - {""}
    )
    stopped = [ids for group in sample(models.rollout_engine, groups, max_new_tokens=30, stop=stops) for ids in group]
    prefixes = [[ids[:end] for end in range(1, len(ids) + 1)] for ids in free]
    assert (
        stopped
        == [next((p for p in each if any(s in decode(p) for s in stops)), each[-1]) for each in prefixes]
        != free
    )
