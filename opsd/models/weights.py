"""Compares, fingerprints and copies a model's weights."""

import copy
import hashlib
from typing import Any

import torch
from torch import nn

_SAMPLED_ELEMENTS = 1024  # of each weight; hashing all of a 7B teacher would slow every start


def weights_fingerprint(model: nn.Module) -> str:
    """The same in either dtype, on any device, and whatever transformers calls the weights."""
    digests = []
    for weight in model.parameters():
        sample = weight.detach().flatten()[:: max(1, weight.numel() // _SAMPLED_ELEMENTS)]
        digests.append(hashlib.sha256(sample.to(torch.bfloat16).float().cpu().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def same_weights(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(
        weight.dtype == theirs[name].dtype and torch.equal(weight, theirs[name].to(weight.device))
        for name, weight in ours.items()
    )


def frozen_copy(model: nn.Module, device: torch.device) -> Any:
    """`model` as it is now. Weights that will not train share their memory, if the device is the same."""
    parameters = {
        id(weight): nn.Parameter(weight.detach().to(device, copy=weight.requires_grad), requires_grad=False)
        for weight in model.parameters()
    }
    return copy.deepcopy(model, parameters).to(device)
