import torch

from tests.support.parts import count_calls, make_groups, make_models


def test_a_kept_prefix_is_not_read_again_and_gives_the_same_bits(student, rows):
    models = make_models(student, {"teacher.prefix_cache_mb": 1})
    groups, calls = make_groups(models, rows), count_calls(models.teachers["teacher"].backbone.decoder)
    first = models.teachers["teacher"].score(groups)
    calls.clear()
    assert torch.equal(models.teachers["teacher"].score(groups), first)
    questions = sum(len(group.teacher) - group.teacher.image_prefix.length + 6 for group in groups)
    assert [arguments["inputs_embeds"].shape[1] for _, arguments in calls] == [questions]
    other = make_models(student, {"teacher.prefix_cache_mb": 1}).teachers["teacher"]
    other.score(groups[2:4])  # as a resumed job would have others stored
    assert torch.equal(other.score(groups), first)
