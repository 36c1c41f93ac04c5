"""Held-out scores: answering and grading examples, the divergence from their teachers, and the student's drift."""

from opsd.evaluation.accuracy import EVALUATED_AT_ONCE, Evaluator, Reply, Side, pass_at, sample_metrics, scores_of
from opsd.evaluation.divergence import DivergenceMeter
from opsd.evaluation.drift import DriftMeter
from opsd.evaluation.metrics import reply_metrics, student_metrics, teacher_metrics
from opsd.evaluation.predictions import verdict_of, write_predictions
