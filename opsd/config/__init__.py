"""The settings of a run: their schema, and loading them from YAML, the command line or Python.

Start with `Config` in `schema.py`, and then `load_config` in `loading.py`.

- `models.py`, `data.py`, `methods.py`, `loss.py`, `routes.py` and `training.py` define the sections of `Config`, from
  the value types in `fields.py`. The string under each field is its entry in docs/settings.md.
- `keys.py` lists every setting by its dotted key, such as `train.steps`.
- `objects.py` replaces the functions and datasets that Python callers pass with names.
- `suggestions.py` and `other_trainers.py` write the error for an unknown setting.
- `secrets.py` hides credentials, and `differences.py` and `scoring.py` help to compare the settings of runs.
"""

from opsd.config.data import DataSettings, SourceSettings
from opsd.config.differences import differing_settings
from opsd.config.fields import BUILTIN_REWARDS, ENVIRONMENT_REWARD, PluginSettings, is_import_path
from opsd.config.keys import flatten, generic_key, with_value
from opsd.config.loading import build_config, load_config, override_config
from opsd.config.loss import DEFAULT_CHUNK_TOKENS, LossSettings, ObjectiveSettings, Reduction
from opsd.config.methods import MAX_RETRY_PAUSE, RewardCase, RewardSettings, RolloutSettings
from opsd.config.models import LoraSettings, Quantization, StudentSettings, TeacherSettings
from opsd.config.routes import ADVANTAGE_OBJECTIVES, DEMONSTRATION_OBJECTIVE, DIVERGENCE, OBJECTIVES, OUTCOMES, Routing
from opsd.config.schema import Config
from opsd.config.scoring import DIVERGENCE_SETTINGS, recorded_settings, scoring_settings
from opsd.config.secrets import hide_secrets, hide_url_credentials, without_credentials
from opsd.config.training import DEFAULT_STEPS, EXCLUSIVE_PAIRS, LoggingSettings, TrainSettings
