"""Dividing a step among ranks and micro-batches."""
