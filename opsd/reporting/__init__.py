"""The console, the run folder and W&B."""
