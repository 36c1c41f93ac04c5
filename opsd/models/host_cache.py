"""A bounded cache of tensors in host memory."""

from collections import OrderedDict

from torch import Tensor

Entry = tuple[Tensor, ...]


class HostCache:
    """Drops the least recently used first."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._tensors: OrderedDict[bytes, Entry] = OrderedDict()
        self.stored_bytes = 0

    def get(self, key: bytes) -> Entry | None:
        return self._tensors.get(key)

    def keep(self, entries: dict[bytes, Entry]) -> None:
        """Adds the entries that are new, and marks them all as just used."""
        for key, entry in entries.items():
            if key in self._tensors:
                self._tensors.move_to_end(key)
            elif _bytes_of(entry) <= self._capacity_bytes:
                self._tensors[key] = tuple(tensor.cpu() for tensor in entry)
                self.stored_bytes += _bytes_of(entry)
        while self.stored_bytes > self._capacity_bytes:
            self.stored_bytes -= _bytes_of(self._tensors.popitem(last=False)[1])


def _bytes_of(entry: Entry) -> int:
    return sum(tensor.nbytes for tensor in entry)
