"""Decides where a job starts, and whether it may go on with a stored run. Start at `resume_point.py`."""

from opsd.resuming.finished import require_same_inputs
from opsd.resuming.lost_rows import stored_entries
from opsd.resuming.resume_point import claim_output_dir, find_resume_point, is_finished
