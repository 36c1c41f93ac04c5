"""The training engine for ZeRO stages 1 to 3, and the rest of opsd's use of DeepSpeed."""

import logging
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from pydantic import ValidationError
from torch import Tensor, nn

from opsd.config import TrainSettings, with_value
from opsd.distributed.optimizer import MAX_BUCKET_ELEMENTS, build_optimizer, clipping_factor, state_tensors
from opsd.distributed.universal import MASTER, read_updates, trained_weights
from opsd.distributed.world import World
from opsd.errors import UserError


def deepspeed_config(
    settings: TrainSettings, dtype: torch.dtype, bucket_elements: int, launcher_options: Mapping[str, Any]
) -> dict[str, Any]:
    """Build the nested config dict for DeepSpeed.

    The launcher's options, under dotted keys, override opsd's defaults, but not the values that training depends on.
    """
    defaults: dict[str, Any] = {
        "zero_optimization.reduce_bucket_size": bucket_elements,
        "data_types.grad_accum_dtype": "fp32",  # a bfloat16 sum would lose more precision with every micro-batch
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the CPU, and needs no compiler
    }
    if settings.offload_optimizer:
        defaults["zero_optimization.offload_optimizer.device"] = "cpu"
    required = {
        "zero_optimization.stage": settings.zero_stage,
        "gradient_clipping": settings.max_grad_norm,
        "bf16.enabled": dtype == torch.bfloat16,
        "bf16.check_grad_overflow": True,  # otherwise stages 1 and 2 apply a non-finite bfloat16 gradient
        # opsd marks the accumulation boundary itself, and scales each micro-batch's loss itself.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
    }
    config: dict[str, Any] = {}
    for key, value in {**defaults, **launcher_options, **required}.items():
        config = with_value(config, key.split("."), value)
    return config


def start_deepspeed(world: World) -> None:
    """Initialise DeepSpeed's communication on the process group that `join_world` started, and silence its logs."""
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # These warnings are about DeepSpeed's calls to torch, which users cannot change.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    if world.device.type == "cpu":
        # This saves 90 s of compiling a shared-memory all-reduce, whose job gloo does too.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist_backend=torch.distributed.get_backend())


def student_partitioner(
    settings: TrainSettings, world: World, launcher_options: Mapping[str, Any], dtype: torch.dtype
) -> Any:
    """Return a `deepspeed.zero.Init` that partitions the student's weights as its ZeRO-3 engine will expect them."""
    start_deepspeed(world)
    config = deepspeed_config(settings, dtype, MAX_BUCKET_ELEMENTS[world.device.type], launcher_options)
    with _config_errors_as_user_errors():
        return deepspeed.zero.Init(nn.Module(), config_dict_or_path=config, dtype=dtype)


def frozen_partitioner(world: World, on_host: bool) -> Any:
    """Return a `deepspeed.zero.Init` that partitions a model without an engine, into host memory if `on_host`."""
    start_deepspeed(world)
    offload_options = {"remote_device": "cpu", "pin_memory": world.device.type == "cuda"} if on_host else {}
    return deepspeed.zero.Init(mem_efficient_linear=False, **offload_options)


@contextmanager
def _config_errors_as_user_errors() -> Iterator[None]:
    """Turn DeepSpeed's validation error for its config into a `UserError` that names each bad key."""
    try:
        yield
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            key = ".".join(str(part) for part in detail["loc"])
            problems.append(f"{key}: {detail['msg']}")
        raise UserError(f"DeepSpeed refuses its config: {'; '.join(problems)}") from None


class ZeroEngine:
    """An `Engine` that trains under DeepSpeed's ZeRO.

    Stage 1 partitions the optimizer's state over the ranks, stage 2 also the gradients, and stage 3 also the weights.
    """

    def __init__(
        self, student: nn.Module, settings: TrainSettings, world: World, launcher_options: Mapping[str, Any]
    ) -> None:
        """Wrap the student and a new AdamW in a DeepSpeed engine. Every rank must do this together."""
        start_deepspeed(world)
        self.weights = trained_weights(student)
        weights = list(self.weights.values())
        bucket_elements = min(MAX_BUCKET_ELEMENTS[world.device.type], sum(weight.numel() for weight in weights))
        config = deepspeed_config(settings, weights[0].dtype, bucket_elements, launcher_options)
        optimizer = build_optimizer(weights, settings)
        # The optimizer needed the shapes of the placeholders, but DeepSpeed expects a partitioned weight to be empty.
        for weight in student.parameters():
            if weight in world.shards:
                weight.data = weight.new_empty(0)

        with _config_errors_as_user_errors():
            self._engine, *_ = deepspeed.initialize(model=student, optimizer=optimizer, config=config)
        if self._engine.dp_world_size != world.size:
            raise UserError(f"DeepSpeed divides the data among {self._engine.dp_world_size} of {world.size} ranks.")

        self.process_group = self._engine.seq_data_parallel_group
        self.updates = 0
        self._world_size = world.size
        self._adam = optimizer
        self._max_norm = settings.max_grad_norm
        self._is_stage_3 = settings.zero_stage == 3
        self._needs_moments_relinked = not self._is_stage_3
        if self._is_stage_3:
            world.shards.add(student.parameters())
            for module in student.modules():
                for weight in getattr(module, "borrowed_weights", ()):  # see `declare_external_weights`
                    deepspeed.zero.register_external_parameter(module, weight)

    def accumulate(self, last: bool, **inputs: Any) -> Any:
        """Run one micro-batch's forward and backward pass, and return the statistics that come with its loss.

        `last` marks the final micro-batch of an update, which is DeepSpeed's gradient accumulation boundary.
        """
        self._engine.set_gradient_accumulation_boundary(last)
        loss, stats = self._engine(**inputs)
        # DeepSpeed averages over the ranks, and the factor makes that a sum.
        self._engine.backward(loss * self._world_size, scale_wrt_gas=False)
        return stats

    def step(self, learning_rate: float, outside_norm: float = 0.0) -> float:
        """Clip the accumulated gradients, take an optimizer step, and return the gradient norm before clipping.

        `outside_norm` is the gradient norm of parameters that train outside the engine, and counts towards the total.
        The result is NaN if DeepSpeed skipped the step because a gradient was not finite.
        """
        for group in self._engine.optimizer.param_groups:
            group["lr"] = learning_rate
        with self._adam.register_step_pre_hook(lambda *_: self._clip_by_total_norm(outside_norm)):
            self._engine.step()
        if not self._engine.was_step_applied():
            return math.nan
        self.updates += 1
        return math.hypot(float(self._engine.get_global_grad_norm()), outside_norm)

    def _clip_by_total_norm(self, outside_norm: float) -> None:
        """Rescale the gradients just before AdamW uses them, so that they are clipped by the total gradient norm.

        DeepSpeed has clipped them by the student's norm alone, without the `outside_norm` of other parameters.
        """
        if not outside_norm:
            return
        student_norm = float(self._engine.optimizer._global_grad_norm)
        total_factor = clipping_factor(math.hypot(student_norm, outside_norm), self._max_norm)
        if total_factor == 1:
            return
        applied_factor = clipping_factor(student_norm, self._max_norm)
        for group in self._adam.param_groups:
            for partition in group["params"]:
                partition.grad.mul_(total_factor / applied_factor)

    @contextmanager
    def gathered_parameters(self, but: Collection[Tensor] = ()) -> Iterator[None]:
        """Gather all of the student's ZeRO-3 parameters except those in `but`, and remove DeepSpeed's hooks meanwhile.

        One gather then lasts for a whole rollout, whereas the hooks would gather and free each weight for every token.
        Below stage 3 this does nothing.
        """
        if not self._is_stage_3:
            yield
            return
        from trl.models.utils import add_hooks, remove_hooks  # slow to import

        weights = [weight for weight in self._engine.module.parameters() if weight not in but]
        with deepspeed.zero.GatheredParameters(weights):
            remove_hooks(self._engine)
            try:
                yield
            finally:
                add_hooks(self._engine)

    def gathered_state(self, name: str, key: str) -> Tensor:
        """Gather the whole float32 master of the weight `name` if `key` is `MASTER`, and otherwise that Adam moment.

        Every rank must call this with the same arguments.
        """
        if self._needs_moments_relinked:
            # Stages 1 and 2 link weights to their moments once the first parameter group has stepped, and so miss the
            # second group.
            self._engine.optimizer._relink_hp_params_optimizer_state()
            self._needs_moments_relinked = False
        weight = self.weights[name]
        if key == MASTER:
            return safe_get_full_fp32_param(weight)
        return safe_get_full_optimizer_state(weight, key)

    def optimizer_state(self) -> list[Tensor] | None:
        """Return this rank's partitions of the master weights and Adam moments, or None if they are swapped to NVMe."""
        zero_optimizer = self._engine.optimizer
        if getattr(zero_optimizer, "swap_optimizer", False):
            return None
        return state_tensors(zero_optimizer.optimizer)

    def restore(self, folder: Path) -> None:
        """Load the weights, the Adam moments and the number of updates from a universal checkpoint.

        This is the universal half of DeepSpeed's `load_checkpoint`. The other half reads state that opsd does not use.
        """
        optimizer = self._engine.optimizer
        self.updates = read_updates(folder)
        if self._is_stage_3:
            optimizer.checkpoint_event_prologue()
        optimizer.load_state_dict(None, load_from_fp32_weights=True, checkpoint_folder=str(folder))
        if self._is_stage_3:
            optimizer.checkpoint_event_epilogue()
        else:
            optimizer.update_lp_params()  # copies the masters to the low-precision weights

    def close(self) -> None:
        """Destroy the DeepSpeed engine and its global references to the student, so that its memory can be freed."""
        student_modules = set(self._engine.module.modules())
        self._engine.destroy()
        # An error inside a forward pass leaves its modules on ZeRO-3's global stack.
        FWD_MODULE_STACK[:] = [module for module in FWD_MODULE_STACK if module not in student_modules]
