"""Saved training state, and models exported from it."""
