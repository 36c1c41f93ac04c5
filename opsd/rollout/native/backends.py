"""Chooses how a backbone decodes: with Triton's kernels and CUDA graphs where they work, or else in plain torch."""

import logging
from subprocess import CalledProcessError

import numpy as np
import torch

from opsd.errors import first_line, is_out_of_memory
from opsd.models import PackedBackbone
from opsd.rollout.native.cuda_graphs import CudaGraphs
from opsd.rollout.native.kv_cache import Layout
from opsd.rollout.native.paged_attention import PagedAttention, TorchPagedAttention
from opsd.rollout.native.runner import ModelRunner

log = logging.getLogger(__name__)


def build_runner(backbone: PackedBackbone, wants_graphs: bool) -> ModelRunner:
    attention = _triton_attention(backbone) if backbone.device.type == "cuda" else None
    # This kind of RoPE reads the positions on the host in every step, which a graph cannot record.
    reads_positions = backbone.family.text_config.rope_parameters.get("rope_type") == "dynamic"
    can_record = not reads_positions and not backbone.experts_wait_for_host
    graphs = CudaGraphs(backbone.device) if attention and wants_graphs and can_record else None
    return ModelRunner(backbone, attention or TorchPagedAttention(), graphs)


def _triton_attention(backbone: PackedBackbone) -> PagedAttention | None:
    """Triton compiles for the GPU at hand, and needs a C compiler for that, so it is tried on the model's shapes."""
    try:
        from triton.errors import TritonError

        from opsd.rollout.native.triton_attention import TritonPagedAttention
    except ImportError as error:
        problem = first_line(error)
    else:
        try:
            attention = TritonPagedAttention(backbone.device, backbone.dtype)
            if agrees_with_torch(attention, backbone):
                return attention
            problem = "their result is not torch's"
        # Triton asserts that it finds libcuda, and writes its kernels to a folder that may be read-only.
        except (TritonError, RuntimeError, CalledProcessError, AssertionError, OSError) as error:
            if is_out_of_memory(error):
                raise
            problem = first_line(error)
    log.warning(f"Sampling goes on without Triton's kernels and without CUDA graphs, which is much slower: {problem}")
    return None


def agrees_with_torch(attention: PagedAttention, backbone: PackedBackbone) -> bool:
    """For two rows that share a prompt of a page and a bit."""
    family, size, generator = backbone.family, attention.page_size, torch.Generator().manual_seed(0)
    heads, key_heads, dim = family.text_config.num_attention_heads, family.key_heads, family.head_dim
    tables = (
        [0, 1, 3, 2],
        [0, 2, 4, 5, 6],
        [[size, 3, 5, 2]],
        [0, 1] * 3,
        [[0, 2, 4], [1, 3, 5]],
        [[3 * size + 4, 2 * size + 1]],
    )
    shapes = (2, 2, 4, key_heads, size, dim), (2, heads, dim), (2, key_heads, dim), (2, key_heads, dim)
    pool, query, key, value = (
        torch.randn(shape, generator=generator).to(backbone.device, backbone.dtype) for shape in shapes
    )
    outputs = []
    for each in (attention, TorchPagedAttention(size)):
        each.load(pool.to(each.dtype, copy=True), Layout(*map(np.array, tables)), heads)
        each.go_to(0)
        outputs.append(each(1, query, key, value, dim**-0.5))
        each.unload()
    return torch.allclose(outputs[0], outputs[1], atol=0.02, rtol=0.02)
