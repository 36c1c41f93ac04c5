"""Ranks, training engines and the exported model."""
