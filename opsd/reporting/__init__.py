"""What a run tells its user: the console, the logs, TensorBoard, W&B and the HTML pages. It imports no torch."""

from opsd.reporting.comparison.pools import pools_of
from opsd.reporting.comparison.results import read_result
from opsd.reporting.comparison.table import table_of
from opsd.reporting.console import restoring_messages, set_up_messages
from opsd.reporting.fork_origin import ForkOrigin, read_fork_origin, write_fork_origin
from opsd.reporting.intervals import TokenSum, describe_accuracy, paired_lead, paired_token_lead
from opsd.reporting.loggers import flush_records, print_outcome, rollout_records, start_loggers
from opsd.reporting.page.comparison import COMPARISON_FILE, write_comparison
from opsd.reporting.page.report import write_report
from opsd.reporting.panels import PHASES, POSITIONS, SAMPLES_TABLE, SECTIONS
from opsd.reporting.records import (
    METRICS_FILE,
    PREDICTIONS_FILE,
    ROLLOUTS_FILE,
    Record,
    read_metrics,
    rewind_records,
)
from opsd.reporting.sample_files import is_explained, rewind_samples
from opsd.reporting.samples import describe_step
from opsd.reporting.tensorboard_events import require_tensorboard
from opsd.reporting.token_details import TokenDetails
from opsd.reporting.verdict_files import VERDICTS_FOLDER, rewind_verdicts, stored_verdicts
from opsd.reporting.wandb_run import LOCAL_MODES, project_name, with_sweep_folder
