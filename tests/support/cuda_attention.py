"""A stand-in for CUDA's two variable-length attention kernels, so that the code around them runs on a CPU."""

import torch
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

from opsd.models.layers.attention_kernels import Blockwise, Sequences


class CudaKernelsOnTheCpu(TorchDispatchMode):
    """Does what the kernels document, and insists on the layouts that they take."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not name.startswith(("_flash_attention", "_efficient_attention")):
            return function(*args, **kwargs or {})
        given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False)) | kwargs
        assert not given["dropout_p"]
        kernel = _flash if name.startswith("_flash") else _efficient
        return kernel(given, name.endswith("forward"))


def _sequences(query_starts, key_starts, longest_query, longest_keys, causal):
    assert all(starts.dtype == torch.int32 and starts.diff().min() > 0 for starts in (query_starts, key_starts))
    assert longest_query >= query_starts.diff().max() and longest_keys >= key_starts.diff().max()
    return Sequences(tuple(query_starts.diff().tolist()), tuple(key_starts.diff().tolist()), causal)


def _flash(given, is_forward):
    assert given["max_q"] >= 2
    sequences = _sequences(given["cum_seq_q"], given["cum_seq_k"], given["max_q"], given["max_k"], given["is_causal"])
    names = ("query", "key", "value") if is_forward else ("grad_out", "query", "key", "value", "out")
    assert all(given[name].ndim == 3 and given[name].is_contiguous() for name in names)
    states = [given[name].transpose(0, 1)[None] for name in names]
    if is_forward:
        out, lse = Blockwise().forward(*states, sequences, given["scale"])
        return out[0].transpose(0, 1), lse[0], *[torch.empty(0)] * 3
    assert given["logsumexp"].is_contiguous()
    gradients = Blockwise().backward(*states, given["logsumexp"][None], sequences, given["scale"])
    return tuple(gradient[0].transpose(0, 1) for gradient in gradients)


def _efficient(given, is_forward):
    layout = [given[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
    sequences = _sequences(*layout, causal={0: False, 2: True}[given["custom_mask_type"]])
    names = ("query", "key", "value") if is_forward else ("grad_out_", "query", "key", "value", "out")
    assert all(len(given[name]) == 1 and given[name].is_contiguous() for name in names)
    assert given["key"].shape[2] == given["query"].shape[2] and given["bias"] is None
    states = [given[name].transpose(1, 2) for name in names]
    width = -(-given["max_seqlen_q"] // 32) * 32
    if is_forward:
        assert given["compute_log_sumexp"]
        out, lse = Blockwise().forward(*states, sequences, given["scale"])
        padded = [pad(part, (0, width - part.shape[2]), value=torch.nan) for part in lse.split(sequences.queries, 2)]
        return out.transpose(1, 2), torch.cat(padded), torch.empty(()), torch.empty(()), *layout[2:]
    padded = given["logsumexp"]
    assert padded.shape[2] == width and padded.is_contiguous()
    assert all(row[:, length:].isposinf().all() for row, length in zip(padded, sequences.queries, strict=True))
    lse = torch.cat([row[:, :length] for row, length in zip(padded, sequences.queries, strict=True)], dim=1)
    gradients = Blockwise().backward(*states, lse[None], sequences, given["scale"])
    return *(gradient.transpose(1, 2) for gradient in gradients), torch.empty(0)
