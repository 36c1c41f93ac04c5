"""The start-up checks that run before any weights load: plug-ins are tried, and every row is validated and measured.

Start with `open_inputs` in `inputs.py`, which is called to train, evaluate, probe, check or plan a run.

- `validation.py` checks each row against the models, with `truncation.py` for prompts that are too long,
  `media_measurer.py` to decode images and videos, and `media_digests.py` to hash their files.
- `split.py` has `Split`, the compact index of validated examples that training and evaluation read from.
- `dataset.py` divides the examples into training and held-out ones, and reports what it found. `held_out_rules.py`
  decides how held-out examples are measured, and `repeats.py` finds those that are also trained on.
- `retained.py` adds the prompts of `eval.retain`, and `scratch.py` makes a temporary folder for the built-in task.
"""

from opsd.preprocessing.dataset import Dataset, Retained
from opsd.preprocessing.inputs import Inputs, open_inputs
from opsd.preprocessing.retained import initial_student_role
from opsd.preprocessing.scratch import scratch_charts
from opsd.preprocessing.split import EXAMPLE_RECORD, Split
from opsd.preprocessing.truncation import with_image_budget
