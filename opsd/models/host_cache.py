"""A bounded cache of tensors in host memory."""

from collections import OrderedDict

from torch import Tensor

Entry = tuple[Tensor, ...]


class HostCache:
    """A least-recently-used cache of tuples of tensors in host memory, with a limit on their total bytes."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()  # the least recently used first
        self.stored_bytes = 0

    def get(self, key: bytes) -> Entry | None:
        """Return the cached tensors for `key`, or `None`. Only `put` marks an entry as recently used."""
        return self._entries.get(key)

    def put(self, entries: dict[bytes, Entry]) -> None:
        """Copy new entries to the host, mark all `entries` as just used, and evict the oldest until the cache fits.

        An entry that is larger than the whole capacity is skipped.
        """
        for key, entry in entries.items():
            if key in self._entries:
                self._entries.move_to_end(key)
            elif _entry_bytes(entry) <= self._capacity_bytes:
                self._entries[key] = tuple(tensor.cpu() for tensor in entry)
                self.stored_bytes += _entry_bytes(entry)

        while self.stored_bytes > self._capacity_bytes:
            _, evicted = self._entries.popitem(last=False)
            self.stored_bytes -= _entry_bytes(evicted)


def _entry_bytes(entry: Entry) -> int:
    """Return the total size of an entry's tensors, in bytes."""
    return sum(tensor.nbytes for tensor in entry)
