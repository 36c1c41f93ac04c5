"""The settings: their schema, and reading them from YAML and the command line."""

from opsd.config.data import DataSettings, SourceSettings
from opsd.config.fields import BUILTIN_REWARDS, Dtype
from opsd.config.loading import build_config, flatten, load_config, with_value
from opsd.config.methods import LossSettings, RewardSettings, RolloutSettings
from opsd.config.models import LoraSettings, StudentSettings, TeacherSettings
from opsd.config.routes import OBJECTIVES, OUTCOMES, Routing
from opsd.config.schema import Config
from opsd.config.training import DEFAULT_STEPS, EXCLUSIVE_PAIRS, LoggingSettings, TrainSettings
