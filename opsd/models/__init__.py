"""Checkpoints, and running them on packed rows."""
