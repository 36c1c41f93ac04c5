import pytest

from opsd.config import scoring_settings
from opsd.scores import ACCURACY, DIVERGENCE, DRIFT
from tests.support.parts import make_config

RANKINGS = {"accuracy": [ACCURACY, DIVERGENCE], "divergence": [DIVERGENCE], "drift": [DRIFT]}


@pytest.mark.parametrize(
    ("change", "affected"),
    [
        ({"loss.beta": 1}, {"divergence"}),
        ({"teacher.prompt_template": "{{ hint }}"}, {"divergence"}),
        ({"teacher.placement": "cpu"}, set()),
        ({"data.answer_match": "relaxed"}, {"accuracy"}),
        ({"data.instruction": "Be brief."}, {"accuracy", "divergence"}),
        ({"eval.max_new_tokens": 3}, {"accuracy", "divergence", "drift"}),
        ({"eval.retain": "other.jsonl"}, {"drift"}),
    ],
)
def test_a_setting_counts_only_for_the_results_that_it_decides(change, affected):
    before = make_config()
    after = make_config(change)
    differing = {
        name
        for name, metrics in RANKINGS.items()
        if scoring_settings(before, metrics) != scoring_settings(after, metrics)
    }
    assert differing == affected
