"""A run's identity: digests of the inputs that its results were made from, to tell later what has changed.

Start at `parts.py`, which defines one such input and the comparison. `data.py`, `models.py` and `code.py` compute the
digests. `record.py` stores them in the run folder, and `base_model.py` ties an adapter or a checkpoint to its base.
"""

from opsd.identity.base_model import adapter_files, recorded_digests, require_recorded_bases
from opsd.identity.code import plugin_parts
from opsd.identity.data import data_parts, scored_rows_part
from opsd.identity.models import model_parts, sampled_weights_part, template_part
from opsd.identity.parts import InputKind, InputPart, changed_parts
from opsd.identity.record import IDENTITY_FILE, read_identity, write_identity
