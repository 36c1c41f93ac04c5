import torch

from tests.support.parts import count_calls, make_groups, make_models, teacher_inputs, teacher_prompt_of


def test_a_kept_prefix_is_not_read_again_and_gives_the_same_bits(student, rows):
    models = make_models(student, {"teacher.prefix_cache_mb": 1})
    groups, calls = make_groups(models, rows), count_calls(models.teachers["teacher"].backbone.decoder)
    first = models.teachers["teacher"].score(teacher_inputs(groups))
    calls.clear()
    assert torch.equal(models.teachers["teacher"].score(teacher_inputs(groups)), first)
    questions = sum(
        len(teacher_prompt_of(group)) - teacher_prompt_of(group).image_prefix.length + 6 for group in groups
    )
    assert [arguments["inputs_embeds"].shape[1] for _, arguments in calls] == [questions]
    other = make_models(student, {"teacher.prefix_cache_mb": 1}).teachers["teacher"]
    other.score(teacher_inputs(groups[2:4]))  # as a resumed job would have others stored
    assert torch.equal(other.score(teacher_inputs(groups)), first)
