from opsd.step.rollout_metrics import _is_repetitive, cites_hint, hint_citations, rollout_metrics
from opsd.types import FinishReason, Message, Replies, View
from tests.support.parts import make_config
from tests.support.recorded_episodes import episode, observed, rollout_of, turn


def completion_metrics(*trajectories):
    metrics = rollout_metrics([rollout_of(*trajectories)], [""], make_config(), step=1)
    return {name.removeprefix("completion/"): value for name, value in metrics.items()}


def test_what_counts_as_repetition_and_as_citing_a_hint():
    assert _is_repetitive((1, 2, 3) * 8) and not _is_repetitive(tuple(range(24))) and not _is_repetitive((1,) * 8)
    assert cites_hint("As the Hint says, 4.", "How many?") and not cites_hint("As the hint says, 4.", "Hint: count.")
    assert not cites_hint("It is chintz.", "What cloth?")


def test_every_turn_can_cite_a_hint_but_not_one_that_the_student_has_read():
    told = observed("Hint: go left.")
    trajectories = [
        episode(turn("The hint says left.", observed("A wall.")), turn("Right.")),
        episode(turn("The hint says left.", told), turn("Left.")),
        episode(turn("Help.", told), turn("The hint says left.")),
        episode(turn("The hint says left."), opening=told),
    ]
    replies = Replies([], [], episodes=[trajectory.episode for trajectory in trajectories])
    messages = (Message("user", ("Find the exit.",)),)
    assert hint_citations(View(messages, ()), replies) == [True, True, False, False]
    assert hint_citations(View(messages, (), tools='[{"name": "hint"}]'), replies) == [False] * 4


def test_a_game_that_its_environment_ends_has_stopped_and_its_repeated_moves_are_no_repetition():
    metrics = completion_metrics(episode(*[turn("go north", observed("A wall."))] * 9, turn("go north")))
    assert (metrics["eos_rate"], metrics["cap_rate"], metrics["repetition_rate"]) == (1, 0, 0)
    assert metrics["mean_length"] == 10 * len("go north")


def test_a_turn_that_runs_on_is_repetition_and_no_eos():
    metrics = completion_metrics(episode(turn("go " * 20, finish_reason=FinishReason.LENGTH)))
    assert (metrics["eos_rate"], metrics["cap_rate"], metrics["repetition_rate"]) == (0, 0, 1)


def test_equal_moves_after_different_openings_are_not_identical_samples():
    first, second = (episode(turn("go"), opening=observed(text)) for text in ("A hall.", "A cave."))
    assert completion_metrics(first, second)["identical_rate"] == 0
    assert completion_metrics(first, first)["identical_rate"] == 1
