"""What is saved of a model: checkpoints to resume from, and Hugging Face folders to use.

For checkpoints, start at `manager.py`, which writes them. `manifest.py` describes and verifies one,
`objective_files.py` stores the objectives' modules, and `copying.py` copies a checkpoint for a fork.

For Hugging Face folders, start at `hugging_face.py`. It writes the weights with `weight_files.py` or `lora.py`, the
config and processor files with `base_files.py` and `processor_files.py`, and the EOS ids with `stop_ids.py`.
"""

from opsd.checkpoints.copying import copy_checkpoint, publish_copy, read_manifest_on_all_ranks, saved_teachers
from opsd.checkpoints.hugging_face import unwrap_peft, write_model
from opsd.checkpoints.manager import CheckpointManager
from opsd.checkpoints.manifest import (
    DamagedCheckpoint,
    Manifest,
    RunIdentity,
    is_checkpoint,
    latest_checkpoint,
    list_checkpoints,
    read_manifest,
    verify_files,
)
from opsd.checkpoints.objective_files import (
    OBJECTIVES_FILE,
    SavedModule,
    changed_modules,
    objective_files,
    read_final_modules,
    read_saved_modules,
    write_final_modules,
)
from opsd.checkpoints.weight_files import merged_weights_by_layer
