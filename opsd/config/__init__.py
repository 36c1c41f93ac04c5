"""The settings: their schema, and reading them from YAML and the command line."""

from opsd.config.data import DataSettings, SourceSettings
from opsd.config.differences import differing_settings
from opsd.config.fields import BUILTIN_REWARDS, ENVIRONMENT_REWARD, PluginSettings, is_import_path
from opsd.config.keys import flatten, generic_key, with_value
from opsd.config.loading import build_config, load_config, override_config
from opsd.config.loss import DEFAULT_CHUNK_TOKENS, LossSettings, ObjectiveSettings, Reduction
from opsd.config.methods import LONGEST_PAUSE, RewardCase, RewardSettings, RolloutSettings
from opsd.config.models import LoraSettings, Quantization, StudentSettings, TeacherSettings
from opsd.config.routes import BY_ADVANTAGE, DIVERGENCE, OBJECTIVES, ON_DEMONSTRATION, OUTCOMES, Routing
from opsd.config.schema import Config
from opsd.config.scoring import DIVERGENCE_SETTINGS, recorded_settings, scoring_settings
from opsd.config.secrets import hide_secrets, hide_url_credentials, without_credentials
from opsd.config.training import DEFAULT_STEPS, EXCLUSIVE_PAIRS, LoggingSettings, TrainSettings
