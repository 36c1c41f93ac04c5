"""The training engine without ZeRO: plain data parallelism through Accelerate, or a single process."""

import math
import os
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from opsd.config import TrainSettings
from opsd.distributed.masters import MasterPair, copy_masters_to_weights, move_gradients_to_masters
from opsd.distributed.optimizer import build_optimizer, state_tensors
from opsd.distributed.universal import MASTER, MOMENTS, read_state, read_updates, trained_weights
from opsd.distributed.world import World


class _Replica(nn.Module):
    """The module that DDP wraps: the student, with a dummy forward pass that fixes the layout of DDP's buckets."""

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.student = student

    def forward(self, *, only_touch_weights: bool = False, **inputs: Any) -> Any:
        """Run the student, or with `only_touch_weights` return the sum of all trainable weights, as a dummy loss.

        The dummy needs an argument because on GPUs, where DDP has `device_ids`, it cannot be called without any.
        """
        if only_touch_weights:
            return sum(weight.sum() for weight in self.parameters() if weight.requires_grad)
        return self.student(**inputs)


class DdpEngine:
    """An `Engine` in which every rank has the whole student and the whole optimizer state."""

    def __init__(self, student: nn.Module, settings: TrainSettings, world: World) -> None:
        self._module: Any = self._wrap_in_ddp(student, world) if world.size > 1 else student
        self._world_size = world.size
        self._max_norm = settings.max_grad_norm or math.inf
        self.weights = trained_weights(student)
        self.process_group = None
        self.updates = 0
        # An update of 1e-5 rounds to nothing in bfloat16, so the optimizer works on float32 master weights, as ZeRO's
        # does. The master of a float32 weight is the same memory.
        self._masters = {name: weight.detach().float() for name, weight in self.weights.items()}
        self._pairs = [MasterPair(weight, self._masters[name]) for name, weight in self.weights.items()]
        self._optimizer = build_optimizer(list(self._masters.values()), settings)

    def accumulate(self, last: bool, **inputs: Any) -> Any:
        """Run one micro-batch's forward and backward pass, and return the statistics that come with its loss.

        The gradients are accumulated in float32, on the master weights. They are summed over the ranks only in the
        `last` micro-batch of an update.
        """
        is_distributed = self._world_size > 1
        if is_distributed and last:
            self._move_gradients_to_weights()
        sync_context = self._module.no_sync() if is_distributed and not last else nullcontext()
        with sync_context:
            loss, stats = self._module(**inputs)
            (loss * self._world_size).backward()  # DDP averages over the ranks, and this makes it a sum

        # A bfloat16 sum would lose more precision with every micro-batch, so those gradients move every time. Autograd
        # accumulates float32 gradients in place, so they need to move only at the end.
        pairs = [pair for pair in self._pairs if last or pair.weight.dtype != torch.float32]
        move_gradients_to_masters(pairs)
        return stats

    @torch.no_grad()
    def step(self, learning_rate: float, outside_norm: float = 0.0) -> float:
        """Clip the accumulated gradients, take an optimizer step, and return the gradient norm before clipping.

        `outside_norm` is the gradient norm of parameters that train outside the engine, and counts towards the total.
        If the total is not finite, the gradients are discarded and no weight changes.
        """
        masters = list(self._masters.values())
        gradients = [master.grad for master in masters if master.grad is not None]
        assert len(gradients) == len(masters)
        total_norm = nn.utils.get_total_norm(gradients)
        if outside_norm:
            total_norm = total_norm.hypot(total_norm.new_tensor(outside_norm))
        norm = total_norm.item()

        if math.isfinite(norm):
            if norm > self._max_norm:  # otherwise torch would load and store every gradient to multiply it by 1
                nn.utils.clip_grads_with_norm_(masters, self._max_norm, total_norm)
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate
            self._optimizer.step()
            self.updates += 1
            copy_masters_to_weights(self._pairs)
        self._optimizer.zero_grad()
        return norm

    def gathered_parameters(self, but: Collection[Tensor] = ()) -> AbstractContextManager[None]:
        """Return a context that does nothing, since under DDP every rank always has all parameters."""
        return nullcontext()

    def gathered_state(self, name: str, key: str) -> Tensor:
        """Return the float32 master of the weight `name` if `key` is `MASTER`, and otherwise that Adam moment."""
        master = self._masters[name]
        return master if key == MASTER else self._optimizer.state[master][key]

    def optimizer_state(self) -> list[Tensor]:
        """Return all master weights and their Adam moments, without copying them."""
        return state_tensors(self._optimizer)

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        """Load the weights, the Adam moments and the number of updates from a universal checkpoint."""
        self.updates = read_updates(folder)
        for name, master in self._masters.items():
            master.copy_(read_state(folder, name, MASTER))
            moments = {key: read_state(folder, name, key).to(master.device) for key in MOMENTS}
            self._optimizer.state[master] = {"step": master.new_tensor(self.updates), **moments}
        copy_masters_to_weights(self._pairs)

    def close(self) -> None:
        """Do nothing, since DDP leaves no reference to the student outside this engine."""

    def _wrap_in_ddp(self, student: nn.Module, world: World) -> nn.Module:
        """Wrap the student in `DistributedDataParallel` through Accelerate, with a reproducible layout of buckets."""
        # `--use_deepspeed` is also how Accelerate starts CPU ranks, so it must not decide the engine here.
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "false"
        accelerator = Accelerator(cpu=world.device.type == "cpu", mixed_precision="no")
        module: nn.Module = accelerator.prepare_model(_Replica(student))
        if not isinstance(module, nn.parallel.DistributedDataParallel):
            raise RuntimeError(f"Accelerate did not set up DDP over {world.size} ranks: {accelerator.state}")
        # DDP rebuilds its buckets after a job's first backward pass, and a gradient's place in its bucket decides the
        # order in which the ranks are summed. If every job starts with the same one, a resumed job rounds alike.
        module(only_touch_weights=True).backward()
        module.zero_grad()
        return module

    def _move_gradients_to_weights(self) -> None:
        """Move the accumulated float32 gradients from the masters back to the weights, in the weights' dtype.

        DDP then all-reduces them together with the gradients of the last micro-batch.
        """
        for weight, master in self._pairs:
            if master.grad is not None:
                weight.grad = master.grad.to(weight.dtype)
                master.grad = None
