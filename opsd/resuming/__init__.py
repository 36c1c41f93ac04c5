"""Decides where a job starts, and whether it may go on with a stored run. Start at `resume_point.py`."""

from opsd.resuming.finished import require_same_inputs
from opsd.resuming.input_checks import JobInputs, with_pinned_revisions
from opsd.resuming.lost_rows import ROWS_FILE, rows_file, stored_entries
from opsd.resuming.resume_checks import accept_inputs, refuse_changed_inputs
from opsd.resuming.resume_point import (
    ResumePoint,
    claim_output_dir,
    find_resume_point,
    is_finished,
    plan_order,
    rewind_folder,
)
