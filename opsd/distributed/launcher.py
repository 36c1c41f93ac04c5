"""Reconciles our settings with the DeepSpeed config that `accelerate launch` was given.

A value that only one of them states applies. Where both state one and they differ, the run is refused.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from opsd.config import EXCLUSIVE_PAIRS, Config, build_config, flatten
from opsd.errors import UserError

log = logging.getLogger(__name__)

# Where the launcher's variables belong in a DeepSpeed config.
_VARIABLES = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "zero_optimization.stage",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "zero_optimization.offload_optimizer.device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH": "zero_optimization.offload_optimizer.nvme_path",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "zero_optimization.offload_param.device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH": "zero_optimization.offload_param.nvme_path",
    "ACCELERATE_GRADIENT_CLIPPING": "gradient_clipping",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "gradient_accumulation_steps",
}
# DeepSpeed keys that are settings of ours under another name.
_SETTINGS = {
    "zero_optimization.stage": "train.zero_stage",
    "gradient_clipping": "train.max_grad_norm",
    "gradient_accumulation_steps": "train.gradient_accumulation_steps",
    "optimizer.params.lr": "train.learning_rate",
    "optimizer.params.weight_decay": "train.weight_decay",
    "optimizer.params.betas": "train.adam_betas",
    "optimizer.params.eps": "train.adam_epsilon",
    "scheduler.params.warmup_max_lr": "train.learning_rate",
    "scheduler.params.warmup_num_steps": "train.warmup_steps",
    "scheduler.params.total_num_steps": "train.steps",
}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_OFFLOAD = "zero_optimization.offload_optimizer.device"
_DECIDED_BY_US = ("train_batch_size", "train_micro_batch_size_per_gpu", "optimizer.", "scheduler.")


def reconcile(config: Config, environment: Mapping[str, str]) -> tuple[Config, dict[str, Any]]:
    """The settings that apply, and the launcher's other DeepSpeed options under dotted keys."""
    options = _launcher_options(environment)
    _refuse_unsupported(options, environment)
    _drop_default_accumulation(options, config)

    adopted: dict[str, Any] = {}
    for setting, value, source in _stated_settings(options, environment):
        ours = _stated_value(config, setting)
        if ours is None:
            ours = adopted.setdefault(setting, value)
        if ours != value:
            raise UserError(f"{setting} is {ours}, but accelerate launch was given {source}. Change or remove one.")
    for first, second in EXCLUSIVE_PAIRS:
        for ours, theirs in ((first, second), (second, first)):
            if f"train.{theirs}" in adopted and (value := getattr(config.train, ours)) is not None:
                given = f"{theirs} {adopted[f'train.{theirs}']}"
                raise UserError(f"train.{ours} is {value}, but accelerate launch was given {given}. Remove one.")
    config = build_config(config.model_dump(exclude_unset=True), adopted, config.objects)

    return config, _engine_options(options, config.train.zero_stage)


def _engine_options(options: Mapping[str, Any], stage: int) -> dict[str, Any]:
    adopted = {*_SETTINGS, "optimizer.type", "scheduler.type", "bf16.enabled", "fp16.enabled"}
    rest = {key: value for key, value in options.items() if key not in adopted and value != "none"}
    if "zero_optimization.offload_param.device" in rest and stage != 3:
        raise UserError(f"DeepSpeed's offload_param needs train.zero_stage 3, not {stage}.")
    reason = "the `train` settings decide that" if stage else "stage 0 runs without DeepSpeed"
    for key in [key for key in rest if stage == 0 or key.startswith(_DECIDED_BY_US)]:
        log.warning(f"The DeepSpeed config's {key} = {rest.pop(key)} is not used; {reason}.")
    return rest


def _launcher_options(environment: Mapping[str, str]) -> dict[str, Any]:
    """All that the launcher states. DeepSpeed's "auto" leaves a value to us."""
    path = environment.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    options = {} if path == "none" else {key: value for key, value in _read_json(Path(path)) if value != "auto"}
    for variable, key in _VARIABLES.items():
        text = environment.get(variable, "auto")
        if text == "auto" or (text == "none" and key != _OFFLOAD):
            continue
        value = text if key.endswith(("device", "path")) else json.loads(text)
        if options.setdefault(key, value) != value:
            raise UserError(f"{path} sets {key} to {options[key]}, but accelerate launch was also given {value}.")
    return options


def _read_json(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"The DeepSpeed config {path} cannot be read: {error}") from None
    if not isinstance(document, dict):
        raise UserError(f"The DeepSpeed config {path} should hold a JSON object.")
    for key, value in flatten(document):
        if value not in (None, {}):
            yield key, tuple(value) if key.endswith(".betas") and isinstance(value, list) else value


def _refuse_unsupported(options: Mapping[str, Any], environment: Mapping[str, str]) -> None:
    precision = "fp16" if options.get("fp16.enabled") else environment.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", "bf16"):
        raise UserError(f"accelerate launch was given {precision}, but student.dtype can be float32 or bfloat16 only.")
    if environment.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        raise UserError("accelerate launch was given FSDP, which is not supported. Use train.zero_stage.")
    # DeepSpeed's "Adam" also decouples its weight decay.
    if str(options.get("optimizer.type", "AdamW")).lower() not in ("adam", "adamw"):
        raise UserError(f"The DeepSpeed config asks for the optimizer {options['optimizer.type']}; opsd uses AdamW.")
    if (scheduler := options.get("scheduler.type", "WarmupLR")) not in _SCHEDULES:
        raise UserError(f"The DeepSpeed config asks for the scheduler {scheduler}; opsd has {', '.join(_SCHEDULES)}.")


def _drop_default_accumulation(options: dict[str, Any], config: Config) -> None:
    """`accelerate config` writes 1 unasked. Adopting it would put a whole step into one micro-batch."""
    if options.get("gradient_accumulation_steps") == 1 and config.train.gradient_accumulation_steps is None:
        del options["gradient_accumulation_steps"]
        log.warning("The launcher's gradient_accumulation_steps = 1 is not used; the token budget applies.")


def _stated_settings(options: Mapping[str, Any], environment: Mapping[str, str]) -> Iterator[tuple[str, Any, str]]:
    """Our setting, the launcher's value for it, and the launcher's own words."""
    for key, setting in _SETTINGS.items():
        if key in options:
            yield setting, options[key], f"{key} {options[key]}"
    if "scheduler.type" in options:
        yield "train.lr_schedule", _SCHEDULES[options["scheduler.type"]], f"scheduler.type {options['scheduler.type']}"
    if _OFFLOAD in options:
        yield "train.offload_optimizer", options[_OFFLOAD] != "none", f"{_OFFLOAD} {options[_OFFLOAD]}"
    if "bf16.enabled" in options:
        dtype = "bfloat16" if options["bf16.enabled"] else "float32"
        yield "student.dtype", dtype, f"bf16.enabled {options['bf16.enabled']}"
    # The launcher passes "no" when it was told nothing.
    elif environment.get("ACCELERATE_MIXED_PRECISION") == "bf16":
        yield "student.dtype", "bfloat16", "mixed_precision bf16"


def _stated_value(config: Config, setting: str) -> Any:
    """None where the user left the choice open."""
    section, key = setting.split(".")
    value = getattr(getattr(config, section), key)
    return value if key in getattr(config, section).model_fields_set and value != "auto" else None
