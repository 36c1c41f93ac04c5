"""The few calls of NCCL that join a server's workers and broadcast to them.

A torch process group cannot do it, since vLLM's end is a bare communicator.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

_TYPES = {torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # ncclDataType_t
_SUM = 0


class NcclError(Exception):
    pass


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def nccl_version() -> str:
    """Return the version of the NCCL library that this process uses, such as `2.30.7`."""
    code = ctypes.c_int()
    _load_library().ncclGetVersion(ctypes.byref(code))
    major, rest = divmod(code.value, 10_000)
    minor, patch = divmod(rest, 100)
    return f"{major}.{minor}.{patch}"


def _load_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libnccl.so.2")  # the copy that torch has loaded
    except OSError as error:
        raise NcclError(str(error)) from None


class Communicator:
    """Rank 0 of one. `join` and `broadcast` wait for the others. `abort` ends that wait from another thread."""

    def __init__(self, device: torch.device) -> None:
        self._library = _load_library()
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._device, self._handle, self._id = device, ctypes.c_void_p(), _UniqueId()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))

    @property
    def unique_id(self) -> bytes:
        return bytes(self._id)

    def join(self, size: int) -> None:
        torch.cuda.set_device(self._device)  # each thread has its own
        self._call("ncclCommInitRank", ctypes.byref(self._handle), size, self._id, 0)
        self._collective("ncclAllReduce", torch.zeros(1, device=self._device), _SUM)  # vLLM's workers warm up so

    def broadcast(self, tensor: Tensor) -> None:
        torch.cuda.set_device(self._device)
        self._collective("ncclBroadcast", tensor.to(self._device).contiguous(), 0)

    def abort(self) -> None:
        if self._handle:
            self._library.ncclCommAbort(self._handle)
            self._handle = ctypes.c_void_p()

    def _collective(self, name: str, tensor: Tensor, operation_or_root: int) -> None:
        stream, address = torch.cuda.current_stream(self._device), ctypes.c_void_p(tensor.data_ptr())
        data = address, address, ctypes.c_size_t(tensor.numel()), _TYPES[tensor.dtype]
        self._call(name, *data, operation_or_root, self._handle, ctypes.c_void_p(stream.cuda_stream))
        stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise NcclError(f"{name}: {self._library.ncclGetErrorString(code).decode()}")
