"""Minimal ctypes bindings of NCCL, to connect to a vLLM server's workers and broadcast to them.

A torch process group cannot do this, since vLLM's end is a bare NCCL communicator.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

_NCCL_DTYPES = {torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # ncclDataType_t
_NCCL_SUM = 0  # ncclRedOp_t
_ROOT_RANK = 0  # this process


class NcclError(Exception):
    """A failure to load the NCCL library, or an error code from one of its functions."""


class _UniqueId(ctypes.Structure):
    """The C struct `ncclUniqueId`, by which the ranks of a communicator find each other."""

    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def nccl_version() -> str:
    """Return the version of the NCCL library that this process uses, such as `2.30.7`."""
    version_code = ctypes.c_int()
    _load_library().ncclGetVersion(ctypes.byref(version_code))
    major, remainder = divmod(version_code.value, 10_000)
    minor, patch = divmod(remainder, 100)
    return f"{major}.{minor}.{patch}"


def _load_library() -> ctypes.CDLL:
    """Return the NCCL shared library that torch has loaded. Raise `NcclError` if there is none."""
    try:
        return ctypes.CDLL("libnccl.so.2")
    except OSError as error:
        raise NcclError(str(error)) from None


class Communicator:
    """An NCCL communicator in which this process is rank 0.

    `join` and `broadcast` block until the other ranks take part. Another thread can end that wait with `abort`.
    """

    def __init__(self, device: torch.device) -> None:
        self._library = _load_library()
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._device = device
        self._handle = ctypes.c_void_p()  # null until `join`
        self._id = _UniqueId()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))

    @property
    def unique_id(self) -> bytes:
        """The id that the other ranks need to join this communicator."""
        return bytes(self._id)

    def join(self, world_size: int) -> None:
        """Initialise the communicator as rank 0 of `world_size`, and block until all other ranks have joined."""
        torch.cuda.set_device(self._device)  # the current device is per thread
        self._call("ncclCommInitRank", ctypes.byref(self._handle), world_size, self._id, _ROOT_RANK)
        # vLLM's workers warm up with an all-reduce, in which every rank must take part.
        self._run_collective("ncclAllReduce", torch.zeros(1, device=self._device), _NCCL_SUM)

    def broadcast(self, tensor: Tensor) -> None:
        """Send a tensor from any device to all other ranks, and block until that is done."""
        torch.cuda.set_device(self._device)
        self._run_collective("ncclBroadcast", tensor.to(self._device).contiguous(), _ROOT_RANK)

    def abort(self) -> None:
        """Destroy the communicator, if it has been initialised, and cancel any operation that is waiting on it."""
        if self._handle:
            self._library.ncclCommAbort(self._handle)
            self._handle = ctypes.c_void_p()

    def _run_collective(self, name: str, tensor: Tensor, operation_or_root: int) -> None:
        """Run the NCCL collective `name` in place on a tensor, and wait for it to finish.

        `operation_or_root` is the reduction of `ncclAllReduce`, or the sending rank of `ncclBroadcast`.
        """
        stream = torch.cuda.current_stream(self._device)
        address = ctypes.c_void_p(tensor.data_ptr())
        count = ctypes.c_size_t(tensor.numel())
        dtype = _NCCL_DTYPES[tensor.dtype]
        stream_handle = ctypes.c_void_p(stream.cuda_stream)
        self._call(name, address, address, count, dtype, operation_or_root, self._handle, stream_handle)
        stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        """Call a function of the NCCL library, and raise `NcclError` if it returns an error code."""
        error_code = getattr(self._library, name)(*arguments)
        if error_code:
            message = self._library.ncclGetErrorString(error_code).decode()
            raise NcclError(f"{name}: {message}")
