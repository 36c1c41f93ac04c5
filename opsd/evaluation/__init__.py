"""Held-out accuracy: answering and grading examples, and each one's verdict."""

from opsd.evaluation.accuracy import EVALUATED_AT_ONCE, Evaluator, Reply, Side, pass_at, sample_metrics
from opsd.evaluation.predictions import verdict_of, write_predictions
