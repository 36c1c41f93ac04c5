"""Everything that a run reports: the console, the run folder's logs, TensorBoard, W&B and the HTML pages.

Start at `start_loggers` in `loggers.py`, which builds the callbacks that training calls. This package imports no torch.

- The console: `console.py`, with `evaluation_text.py` for evaluations and `health.py` for warnings.
- The run folder's files: `records.py`, `verdict_files.py`, `sample_files.py` and `fork_origin.py`. `run_record.py`
  reads them all back.
- The samples that the report shows token by token: `token_details.py` gathers their values, and `samples.py` describes
  them, with `episode_excerpts.py` for episodes.
- Dashboards: `wandb_run.py` and `tensorboard_events.py`. `panels.py` lists the plots.
- Held-out scores: `intervals.py` for confidence intervals, and `measures.py` and `score_notes.py` for whether two
  scores are comparable.
- `comparison/` computes the table of `opsd compare`, and `page/` renders the HTML pages.
"""

from opsd.reporting.comparison.pools import group_into_pools
from opsd.reporting.comparison.results import read_evaluation
from opsd.reporting.comparison.table import build_comparison_table
from opsd.reporting.console import restore_logging_on_exit, set_up_console_logging
from opsd.reporting.fork_origin import ForkOrigin, read_fork_origin, write_fork_origin
from opsd.reporting.intervals import TokenSum, describe_accuracy, paired_lead, paired_token_lead
from opsd.reporting.loggers import flush_records, print_outcome, rollout_records, start_loggers
from opsd.reporting.page.comparison import COMPARISON_FILE, write_comparison
from opsd.reporting.page.report import write_report
from opsd.reporting.panels import PANEL_SECTIONS, POSITION_SPANS, SAMPLES_TABLE, STEP_PHASES
from opsd.reporting.records import (
    METRICS_FILE,
    PREDICTIONS_FILE,
    ROLLOUTS_FILE,
    Record,
    read_metrics,
    rewind_records,
)
from opsd.reporting.sample_files import is_explained_step, rewind_samples
from opsd.reporting.samples import build_samples_record
from opsd.reporting.tensorboard_events import require_tensorboard
from opsd.reporting.token_details import TokenDetails
from opsd.reporting.verdict_files import VERDICTS_FOLDER, rewind_verdicts, stored_verdicts
from opsd.reporting.wandb_run import WANDB_LOCAL_MODES, wandb_project_name, with_sweep_folder
