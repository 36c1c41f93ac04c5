from pathlib import Path

import pytest

from opsd.scores import ACCURACY, HeldOutScores

SAVED = {2: Path("step-2"), 4: Path("step-4")}


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ({0: 1.0, 2: 0.0, 4: 0.0}, None),
        ({0: 0.5, 2: 0.5, 4: 0.1}, None),
        ({0: 0.5, 1: 0.9, 4: 0.1}, None),
        ({0: 0.5, 2: 0.7, 4: 0.1}, "The best checkpoint, at 70.0%, is step-2"),
        ({4: 0.0}, "The best checkpoint, at 0.0%, is step-4"),
    ],
)
def test_a_checkpoint_is_called_the_best_only_if_it_beat_the_start(accuracies, expected):
    assert HeldOutScores(ACCURACY, accuracies).describe_best(SAVED) == expected
