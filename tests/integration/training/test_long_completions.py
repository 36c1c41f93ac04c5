"""What only shows at length, or over many micro-batches."""

import pytest

from tests.support import checkpoints
from tests.support.activations import kept_activations
from tests.support.checks.training import long_completions
from tests.support.files import write_rows
from tests.support.parts import make_groups, make_models, student_loss


def test_a_completion_of_many_pages_and_chunks_is_sampled_and_trained(tmp_path):
    long_completions.check_a_long_completion_is_sampled_and_trained(tmp_path, tokens=600)


def test_the_activations_that_are_kept_grow_in_proportion_to_the_completions(tmp_path):
    models = make_models(checkpoints.text_model(tmp_path, max_position_embeddings=32768))
    rows, kept = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go on."}]), []
    for length in (1024, 10240):
        with kept_activations(models.student.parameters()) as measure:
            _loss = student_loss(models, make_groups(models, rows, [(5,) * length] * 2))
            kept.append(measure())
    assert 9 < kept[1] / kept[0] <= 10


@pytest.mark.parametrize("layout", [{"train.zero_stage": 0}, {}], ids=["DDP", "ZeRO-2"])
def test_bfloat16_gradients_add_up_in_float32(tmp_path, layout):
    long_completions.check_bfloat16_gradients_add_up_in_float32(tmp_path, 2, layout)


def test_a_bfloat16_run_without_zero_resumes_exactly(tmp_path, resumable):
    long_completions.check_a_bfloat16_run_resumes_exactly(tmp_path, resumable, 1, 0)
