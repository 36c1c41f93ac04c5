"""The merging of opsd's settings with the DeepSpeed config that `accelerate launch` was given.

A value that only one of the two sets applies. If both set it and they differ, the run is rejected.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from opsd.config import EXCLUSIVE_PAIRS, Config, build_config, flatten
from opsd.errors import UserError

log = logging.getLogger(__name__)

# The key of a DeepSpeed config that each of the launcher's environment variables sets.
_KEY_BY_VARIABLE = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "zero_optimization.stage",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "zero_optimization.offload_optimizer.device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH": "zero_optimization.offload_optimizer.nvme_path",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "zero_optimization.offload_param.device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH": "zero_optimization.offload_param.nvme_path",
    "ACCELERATE_GRADIENT_CLIPPING": "gradient_clipping",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "gradient_accumulation_steps",
}
# The DeepSpeed keys that are opsd's settings under another name.
_SETTING_BY_KEY = {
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
_SCHEDULE_BY_SCHEDULER = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_OPTIMIZER_OFFLOAD_KEY = "zero_optimization.offload_optimizer.device"
# Any other key with one of these prefixes is ignored, since the `train` settings decide it.
_IGNORED_KEY_PREFIXES = ("train_batch_size", "train_micro_batch_size_per_gpu", "optimizer.", "scheduler.")


def merge_launcher_settings(config: Config, environment: Mapping[str, str]) -> tuple[Config, dict[str, Any]]:
    """Merge what `accelerate launch` was given, which it passes in environment variables, into the config.

    Returns:
        The config with the launcher's values for the settings that the user left unset, and the launcher's remaining
        DeepSpeed options under dotted keys, for the engine.

    Raises:
        UserError: If the two conflict, or the launcher asks for something that opsd does not support.
    """
    options = _read_launcher_options(environment)
    _reject_unsupported(options, environment)
    _drop_default_accumulation(options, config)

    adopted_settings: dict[str, Any] = {}
    for setting, launcher_value, source in _launcher_settings(options, environment):
        value = _explicit_value(config, setting)
        if value is None:
            value = adopted_settings.setdefault(setting, launcher_value)  # two keys may give the same setting
        if value != launcher_value:
            raise UserError(f"{setting} is {value}, but accelerate launch was given {source}. Change or remove one.")
    _reject_exclusive_settings(config, adopted_settings)

    config = build_config(config.model_dump(exclude_unset=True), adopted_settings, config.objects)
    return config, _engine_options(options, config.train.zero_stage)


def _reject_exclusive_settings(config: Config, adopted_settings: Mapping[str, Any]) -> None:
    """Raise a `UserError` if the config sets one of two mutually exclusive settings, and the launcher the other."""
    for first, second in EXCLUSIVE_PAIRS:
        for config_name, launcher_name in ((first, second), (second, first)):
            launcher_setting = f"train.{launcher_name}"
            if launcher_setting not in adopted_settings:
                continue
            value = getattr(config.train, config_name)
            if value is not None:
                source = f"{launcher_name} {adopted_settings[launcher_setting]}"
                raise UserError(
                    f"train.{config_name} is {value}, but accelerate launch was given {source}. Remove one."
                )


def _engine_options(options: Mapping[str, Any], stage: int) -> dict[str, Any]:
    """Return the launcher's DeepSpeed options that are no settings of opsd's, to pass on to the engine.

    Options that cannot apply are dropped with a warning. At ZeRO stage 0 that is all of them.
    """
    adopted_keys = {*_SETTING_BY_KEY, "optimizer.type", "scheduler.type", "bf16.enabled", "fp16.enabled"}
    remaining = {key: value for key, value in options.items() if key not in adopted_keys and value != "none"}
    if "zero_optimization.offload_param.device" in remaining and stage != 3:
        raise UserError(f"DeepSpeed's offload_param needs train.zero_stage 3, not {stage}.")

    reason = "the `train` settings decide that" if stage else "stage 0 runs without DeepSpeed"
    engine_options = {}
    for key, value in remaining.items():
        if stage == 0 or key.startswith(_IGNORED_KEY_PREFIXES):
            log.warning(f"The DeepSpeed config's {key} = {value} is not used; {reason}.")
        else:
            engine_options[key] = value
    return engine_options


def _read_launcher_options(environment: Mapping[str, str]) -> dict[str, Any]:
    """Collect the launcher's DeepSpeed options under dotted keys, from its JSON file and its environment variables.

    Values of "auto" are left out, since they leave the choice to opsd. If the file and a variable disagree, this raises
    a `UserError`.
    """
    options = {}
    path = environment.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if path != "none":
        options = {key: value for key, value in _read_config_file(Path(path)) if value != "auto"}

    for variable, key in _KEY_BY_VARIABLE.items():
        text = environment.get(variable, "auto")
        # "none" stands for an unset variable, except for the optimizer's offload, which it turns off.
        if text == "auto" or (text == "none" and key != _OPTIMIZER_OFFLOAD_KEY):
            continue
        value = text if key.endswith(("device", "path")) else json.loads(text)
        options.setdefault(key, value)
        if options[key] != value:
            raise UserError(f"{path} sets {key} to {options[key]}, but accelerate launch was also given {value}.")
    return options


def _read_config_file(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each entry of a DeepSpeed JSON config, except for null and empty ones."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"The DeepSpeed config {path} cannot be read: {error}") from None
    if not isinstance(document, dict):
        raise UserError(f"The DeepSpeed config {path} should hold a JSON object.")
    for key, value in flatten(document):
        if value in (None, {}):
            continue
        if key.endswith(".betas") and isinstance(value, list):
            value = tuple(value)  # so that it can equal `train.adam_betas`
        yield key, value


def _reject_unsupported(options: Mapping[str, Any], environment: Mapping[str, str]) -> None:
    """Raise a `UserError` if the launcher asks for a precision, FSDP, an optimizer or a scheduler that opsd lacks."""
    precision = "fp16" if options.get("fp16.enabled") else environment.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", "bf16"):
        raise UserError(f"accelerate launch was given {precision}, but student.dtype can be float32 or bfloat16 only.")
    if environment.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        raise UserError("accelerate launch was given FSDP, which is not supported. Use train.zero_stage.")

    optimizer = options.get("optimizer.type", "AdamW")
    if str(optimizer).lower() not in ("adam", "adamw"):  # DeepSpeed's "Adam" also decouples its weight decay
        raise UserError(f"The DeepSpeed config asks for the optimizer {optimizer}; opsd uses AdamW.")
    scheduler = options.get("scheduler.type", "WarmupLR")
    if scheduler not in _SCHEDULE_BY_SCHEDULER:
        supported = ", ".join(_SCHEDULE_BY_SCHEDULER)
        raise UserError(f"The DeepSpeed config asks for the scheduler {scheduler}; opsd has {supported}.")


def _drop_default_accumulation(options: dict[str, Any], config: Config) -> None:
    """Remove the launcher's `gradient_accumulation_steps` of 1 from `options`, unless the config sets that too.

    `accelerate config` writes that value by default, and adopting it would put a whole step into one micro-batch.
    """
    if options.get("gradient_accumulation_steps") == 1 and config.train.gradient_accumulation_steps is None:
        del options["gradient_accumulation_steps"]
        log.warning("The launcher's gradient_accumulation_steps = 1 is not used; the token budget applies.")


def _launcher_settings(options: Mapping[str, Any], environment: Mapping[str, str]) -> Iterator[tuple[str, Any, str]]:
    """Translate the launcher's options to opsd's settings.

    Yields:
        The setting's dotted key, its value, and the option as the launcher spells it, for error messages.
    """
    for key, setting in _SETTING_BY_KEY.items():
        if key in options:
            yield setting, options[key], f"{key} {options[key]}"
    if "scheduler.type" in options:
        scheduler = options["scheduler.type"]
        yield "train.lr_schedule", _SCHEDULE_BY_SCHEDULER[scheduler], f"scheduler.type {scheduler}"
    if _OPTIMIZER_OFFLOAD_KEY in options:
        offload_device = options[_OPTIMIZER_OFFLOAD_KEY]
        yield "train.offload_optimizer", offload_device != "none", f"{_OPTIMIZER_OFFLOAD_KEY} {offload_device}"

    if "bf16.enabled" in options:
        dtype = "bfloat16" if options["bf16.enabled"] else "float32"
        yield "student.dtype", dtype, f"bf16.enabled {options['bf16.enabled']}"
    # "no" does not mean float32, since the launcher also passes it when it was given nothing.
    elif environment.get("ACCELERATE_MIXED_PRECISION") == "bf16":
        yield "student.dtype", "bfloat16", "mixed_precision bf16"


def _explicit_value(config: Config, setting: str) -> Any:
    """Return the value that the user gave a dotted setting, or None if they left it unset or set it to "auto"."""
    section_name, key = setting.split(".")
    section = getattr(config, section_name)
    value = getattr(section, key)
    if key not in section.model_fields_set or value == "auto":
        return None
    return value
