"""A run's training method: its objectives, token weights and teacher contexts, and what a step must prepare for them.

Start at `load_method` in `loading.py`. Users' plug-ins do not declare what they use, so `trial.py` calls each of them
on made-up samples and records what it asks for. `module_trial.py` and `hidden_sizes.py` support that trial for
objectives that have parameters or use hidden states.
"""

from opsd.method.loading import Method, load_method, primary_teacher_views
