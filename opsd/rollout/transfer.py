"""Sends the host's arrays to a device without waiting for the work that is queued there."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def send(values: ArrayLike, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    # A copy from memory that is not pinned may wait for the stream.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
