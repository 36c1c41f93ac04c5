"""The identity of a run's inputs: what its results were made from, and what has changed since. Start at `parts.py`."""

from opsd.identity.base_model import adapter_files, recorded_digests, require_recorded_bases
from opsd.identity.code import plugin_parts
from opsd.identity.data import data_parts, scored_rows_part
from opsd.identity.models import model_parts, sampled_weights_part, template_part
from opsd.identity.parts import Kind, Part, changed_parts
from opsd.identity.record import IDENTITY_FILE, read_identity, write_identity
