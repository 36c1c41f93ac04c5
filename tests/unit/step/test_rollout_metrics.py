from opsd.step.rollout_metrics import _is_repetitive, cites_hint


def test_what_counts_as_repetition_and_as_citing_a_hint():
    assert _is_repetitive((1, 2, 3) * 8) and not _is_repetitive(tuple(range(24))) and not _is_repetitive((1,) * 8)
    assert cites_hint("As the Hint says, 4.", "How many?") and not cites_hint("As the hint says, 4.", "Hint: count.")
    assert not cites_hint("It is chintz.", "What cloth?")
