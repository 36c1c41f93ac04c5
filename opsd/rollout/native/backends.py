"""The choice of how to decode: with Triton's kernels and CUDA graphs where they work, and otherwise in plain torch."""

import logging
from subprocess import CalledProcessError

import numpy as np
import torch
from torch import Tensor

from opsd.errors import first_line, is_out_of_memory
from opsd.models import PackedBackbone
from opsd.rollout.native.cuda_graphs import CudaGraphs
from opsd.rollout.native.kv_cache import PageLayout
from opsd.rollout.native.paged_attention import PagedAttention, TorchPagedAttention
from opsd.rollout.native.runner import ModelRunner

log = logging.getLogger(__name__)


def build_runner(backbone: PackedBackbone, wants_graphs: bool) -> ModelRunner:
    """Build the `ModelRunner` for a backbone, with the fastest paged attention that works on its device.

    CUDA graphs are used only if they are wanted, Triton's attention works, and no decode step synchronises with the
    host.
    """
    triton_attention = _try_triton_attention(backbone) if backbone.device.type == "cuda" else None
    if triton_attention is None:
        return ModelRunner(backbone, TorchPagedAttention(), None)

    # Dynamic RoPE copies the positions to the host in every step, which a graph cannot record.
    has_dynamic_rope = backbone.family.text_config.rope_parameters.get("rope_type") == "dynamic"
    can_record = not has_dynamic_rope and not backbone.experts_sync_with_host
    graphs = CudaGraphs(backbone.device) if wants_graphs and can_record else None
    return ModelRunner(backbone, triton_attention, graphs)


def _try_triton_attention(backbone: PackedBackbone) -> PagedAttention | None:
    """Return Triton's paged attention if it runs here and agrees with torch's. Otherwise warn, and return None.

    Triton compiles for the GPU at hand and needs a C compiler to do so, so the kernels are tried on the model's shapes.
    """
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
    """Return whether `attention` matches `TorchPagedAttention` on one random decode step with the model's shapes."""
    page_size = attention.page_size
    heads = backbone.family.text_config.num_attention_heads
    key_heads = backbone.family.key_heads
    dim = backbone.family.head_dim
    generator = torch.Generator().manual_seed(0)

    def random_tensor(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(backbone.device, backbone.dtype)

    pool = random_tensor(2, 2, 4, key_heads, page_size, dim)  # two layers of four pages
    query = random_tensor(2, heads, dim)
    key = random_tensor(2, key_heads, dim)
    value = random_tensor(2, key_heads, dim)

    outputs = []
    for implementation in (attention, TorchPagedAttention(page_size)):
        implementation.load(pool.to(implementation.dtype, copy=True), _trial_layout(page_size), heads)
        implementation.select_step(0)
        outputs.append(implementation(1, query, key, value, dim**-0.5))
        implementation.unload()
    return torch.allclose(outputs[0], outputs[1], atol=0.02, rtol=0.02)


def _trial_layout(page_size: int) -> PageLayout:
    """Return a small page table for testing attention kernels: one decode step of two rows that share a prompt.

    The prompt fills page 0 and three slots of page 1. Row 0 writes its fifth token to page 3, and row 1 its second to
    page 2.
    """
    return PageLayout(
        pages=np.array([0, 1, 3, 2]),
        starts=np.array([0, 2, 4, 5, 6]),
        filled=np.array([[page_size, 3, 5, 2]]),
        readers=np.array([0, 1] * 3),
        splits=np.array([[0, 2, 4], [1, 3, 5]]),
        slots=np.array([[3 * page_size + 4, 2 * page_size + 1]]),
    )
