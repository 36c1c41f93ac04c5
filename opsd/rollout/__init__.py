"""The rollout engines, which sample completions and episodes from prompts and seeds.

Start at `engine.py`, which defines the `RolloutEngine` protocol. Three engines implement it:

- `native/` is opsd's engine with continuous batching and a paged KV cache, for models on the packed path.
- `plain_engine.py` samples from any other model, through its transformers forward pass and cache.
- `vllm_engine.py` sends requests to vLLM servers, and `served_episodes.py` plays its episodes.

The first two share the code that turns a hidden state into a token:

- `sampler.py` computes the logits, draws the next token, and decides when a sample ends.
- `vocabulary.py`, `repetition.py` and `truncation.py` restrict which tokens can be drawn.
- `draws.py` and `triton_draws.py` draw from the softmax, and `draw_backends.py` chooses between them.
- `noise.py` derives the random numbers from a sample's seed, so that batching does not affect them.

`requests.py` has a sample's state during generation, and `episode.py` the interface of a multi-turn episode.
"""

from opsd.rollout.engine import RolloutEngine, build_rollout_engine
from opsd.rollout.native.paged_attention import PAGE_SIZE
from opsd.rollout.native.runner import MAX_DECODE_BATCH_SIZE
from opsd.rollout.noise import sample_seed, turn_seed
from opsd.rollout.vllm_engine import VllmEngine
from opsd.rollout.vocabulary import Vocabulary
