"""Pretrained models: opening them, encoding their prompts, and running their forward passes.

Start at `PretrainedModel` in `loading/pretrained.py`, and then read `Backbone` in `backbones/base.py`. A model runs on
one of two paths. The packed path puts many samples into one sequence and computes each prompt once, and it needs a
`PackedFamily`. The plain path calls transformers' own forward on one sample at a time, and works for other models too.

- `loading/` finds a model's files, and loads its processor and weights.
- `families/` has everything that depends on the architecture.
- `chat/` renders prompts and targets with the chat template, and decodes replies. `control_tokens.py` keeps special
  tokens out of users' text.
- `encoding.py` and `observations.py` turn chats into token ids and image tiles, with the help of `media.py`.
- `backbones/` computes hidden states, on the packed or the plain path.
- `layers/` has the attention, recurrence and matrix kernels of the packed path, and the LM head.
- `halves/` expresses a decoder layer as two pure functions, for `torch.compile` and for fast decoding.
- `trainable.py`, `adapters.py` and `expert_lora.py` freeze weights and add LoRA.
- `streaming.py` runs a model whose weights are offloaded or sharded, and `host_cache.py` caches tensors on the host.
"""

from opsd.models.adapters import adapt_student, attach_frozen, freeze_student, lora_layers, merging_reader
from opsd.models.backbones.base import Backbone
from opsd.models.backbones.frozen_tower import FrozenTower, FrozenTowers
from opsd.models.backbones.packed import PackedBackbone
from opsd.models.backbones.plain import PlainBackbone
from opsd.models.backbones.selection import (
    build_backbone,
    choose_path_by_settings,
    choose_path_by_trial,
    warn_of_plain_paths,
)
from opsd.models.backbones.transformers_forward import TransformersCache
from opsd.models.chat.dialect import thought_tags
from opsd.models.chat.fitting import takes_tools
from opsd.models.chat.joins import check_joins
from opsd.models.chat.prompts import render_prompt
from opsd.models.chat.replies import decode_replies, start_of_reply
from opsd.models.chat.sampled_turns import check_calls_are_parsable, decode_turn
from opsd.models.chat.targets import demonstration_ids, end_of_turn_ids, omits_thought
from opsd.models.chat.template import TRIAL_VIEW
from opsd.models.encoding import (
    encode,
    encode_views,
    image_lengths,
    images_for_server,
    prompt_length,
    server_would_encode_differently,
    trial_prompt,
)
from opsd.models.expert_lora import simplify_expert_adapters
from opsd.models.families.base import Capabilities, Family
from opsd.models.halves.decoding import DecodingStep
from opsd.models.halves.sampling import LeanDecoding, merged_weights_bytes
from opsd.models.host_cache import HostCache
from opsd.models.layers.attention_plan import CHEAP_COPY_ROWS, plan_continuations
from opsd.models.layers.compiling import Compiler, mark_rows_dynamic
from opsd.models.layers.cpu_matmul import times_transposed, times_transposed_into
from opsd.models.layers.gathered_attention import GatheredAttention
from opsd.models.layers.head import HEAD_ALIGNMENT, Head
from opsd.models.layers.quantized_linear import quantized_layers
from opsd.models.layers.recurrence import ContinuedRecurrence
from opsd.models.loading.hub import ADAPTER_CONFIG
from opsd.models.loading.location import Location, is_adapter, locate
from opsd.models.loading.overlays import Holder, Lora, WeightReader
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.loading.quantizing import (
    check_nothing_is_merged,
    check_quantization,
    is_quantized,
    quantize_skeleton,
    rounding_reader,
)
from opsd.models.loading.trained_format import read_trained_format, with_quantization, write_trained_format
from opsd.models.loading.weight_files import open_base_lazily, open_lazily, weight_paths
from opsd.models.loading.weights import frozen_copy, load_into, weights_fingerprint
from opsd.models.observations import encode_observation
from opsd.models.streaming import stream_weights, streamed_units, weights_of_units
from opsd.models.trainable import add_lora, enable_activation_checkpointing, freeze_parts, lora_targets
