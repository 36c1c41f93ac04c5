"""Sampling completions from prompts and seeds: the engines, their caches, and the choice of each token."""

from opsd.rollout.engine import RolloutEngine, build_rollout_engine
from opsd.rollout.native.paged_attention import PAGE_SIZE
from opsd.rollout.native.runner import MOST_ROWS
from opsd.rollout.noise import sample_seed, turn_seed
from opsd.rollout.vllm_engine import VllmEngine
from opsd.rollout.vocabulary import Vocabulary
