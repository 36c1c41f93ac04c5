"""Measures the activations that autograd keeps for the backward pass."""

from contextlib import contextmanager

import torch


@contextmanager
def kept_activations(weights):
    """Gives what reads their bytes. Memory that several tensors share counts once, and the weights' not at all."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def total():
        own = {weight.untyped_storage().data_ptr() for weight in weights}
        return sum(size for address, size in kept.items() if address not in own)

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        yield total
