"""Plug-ins tried, and rows checked and measured against the models, before any weights load."""

from opsd.preprocessing.dataset import Dataset, Retained
from opsd.preprocessing.inputs import Inputs, open_inputs
from opsd.preprocessing.retained import initial_student_role
from opsd.preprocessing.scratch import scratch_charts
from opsd.preprocessing.split import ENTRY, Split
from opsd.preprocessing.truncation import at_resolution
