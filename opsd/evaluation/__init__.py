"""Held-out evaluation: accuracy, the divergence from the teacher, and the drift from the initial student.

Start at `Evaluator` in `accuracy.py`, which generates and grades replies. `divergence.py` compares student and teacher
on those replies, and `drift.py` uses it to measure forgetting. `metrics.py` turns replies into metrics, and
`predictions.py` writes them to a file.
"""

from opsd.evaluation.accuracy import (
    EVAL_BATCH_SIZE,
    Evaluator,
    GradedReply,
    PromptSide,
    pass_at,
    sample_metrics,
    scores_of,
)
from opsd.evaluation.divergence import DivergenceMeter
from opsd.evaluation.drift import DriftMeter
from opsd.evaluation.metrics import reply_metrics, student_metrics, teacher_metrics
from opsd.evaluation.predictions import verdict_record, write_predictions
