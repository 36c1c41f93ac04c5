"""Host-to-device copies that do not synchronise."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def send(values: ArrayLike, device: torch.device) -> Tensor:
    """Return a host array as a tensor on `device`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if device.type != "cuda":
        return tensor.to(device)
    # A copy from memory that is not pinned may wait for the stream.
    return tensor.pin_memory().to(device, non_blocking=True)
