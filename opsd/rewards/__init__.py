"""Grading replies: the built-in answer checks, and users' reward functions. It imports no torch."""

from opsd.rewards.grader import Grader
