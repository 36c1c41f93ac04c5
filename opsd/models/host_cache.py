"""A bounded cache of tensors in host memory."""

from collections import OrderedDict

from torch import Tensor


class HostCache:
    """Drops the least recently used first."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._tensors: OrderedDict[bytes, Tensor] = OrderedDict()
        self.stored_bytes = 0

    def get(self, key: bytes) -> Tensor | None:
        return self._tensors.get(key)

    def keep(self, tensors: dict[bytes, Tensor]) -> None:
        """Adds the tensors that are new, and marks them all as just used."""
        for key, tensor in tensors.items():
            if key in self._tensors:
                self._tensors.move_to_end(key)
            elif tensor.nbytes <= self._capacity_bytes:
                self._tensors[key] = tensor.cpu()
                self.stored_bytes += tensor.nbytes
        while self.stored_bytes > self._capacity_bytes:
            self.stored_bytes -= self._tensors.popitem(last=False)[1].nbytes
