"""Held-out accuracy: answering and grading examples, and the statistics of the result."""

from opsd.evaluation.accuracy import EVALUATED_AT_ONCE, Evaluator, Reply, Side, sample_metrics
from opsd.evaluation.predictions import write_predictions
from opsd.evaluation.statistics import describe_accuracy, paired_lead, pass_at
