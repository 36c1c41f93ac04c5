"""Runs side by side: each one's result, seeds pooled, paired differences, and the table of them."""
