"""Sampling completions from prompts and seeds: the engine, its KV cache, and the choice of each token."""

from opsd.rollout.native_engine import NativeEngine
from opsd.rollout.sampling import sample_seed
from opsd.rollout.vocabulary import Vocabulary
