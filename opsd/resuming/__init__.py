"""Where a job starts: at step 0, from its run's last checkpoint, or as a fork from another run's checkpoint.

A run is all that goes into one `output_dir`, and a job is one launch of it. Start at `resume_point.py`.

- `folder_claim.py` locks the run folder, and `run_settings.py` lists the settings that may change between jobs.
- `input_checks.py` collects the digests of a job's inputs. `resume_checks.py` decides what a change to them means for a
  run that resumes, and `finished.py` for one that has finished.
- `earlier_scores.py`, `lost_rows.py` and `objective_modules.py` handle outdated scores, rows that have become
  unreadable, and the objectives' weights.
- `fork_origin.py` finds a fork's parent, `fork_start.py` copies it, and `fork_checks.py` decides what may change.
"""

from opsd.resuming.finished import require_same_inputs
from opsd.resuming.folder_claim import CHARTS_FOLDER, claim_output_dir
from opsd.resuming.fork_checks import with_place_in_data
from opsd.resuming.fork_origin import check_fork_folders, is_new_fork
from opsd.resuming.fork_start import begin_fork, stage_fork
from opsd.resuming.input_checks import JobInputs, with_pinned_revisions
from opsd.resuming.lost_rows import ROWS_FILE, rows_file, stored_entries
from opsd.resuming.objective_modules import modules_to_restore
from opsd.resuming.resume_checks import accept_inputs, reject_changed_inputs
from opsd.resuming.resume_point import ResumePoint, find_resume_point, is_finished, plan_order, rewind_folder
