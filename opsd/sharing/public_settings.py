"""A run's settings as strangers may read them: without credentials, servers' addresses or local paths."""

import re
from pathlib import PurePosixPath
from typing import Any

from opsd.config import Config, hide_secrets, with_value

_HIDDEN = "(hidden)"

# These say where a run reports, and nothing about the model.
_PRIVATE_SECTIONS = {"output_dir", "logging", "callbacks"}
# A reader looks for these first, so they are shown even at their defaults.
_MAIN_SETTINGS = (
    "seed",
    "student.lora",
    "rollout.samples_per_prompt",
    "rollout.max_new_tokens",
    "rollout.temperature",
    "loss.beta",
    "train.steps",
    "train.prompts_per_step",
    "train.learning_rate",
    "train.lr_schedule",
)
_PATH_KEYS = {"model", "train", "eval", "retain", "path", "media_root", "fork_from", "cache_dir", "vision_cache_dir"}

_ADDRESS = re.compile(r"\b[a-zA-Z][a-zA-Z0-9+.-]{0,15}://[^\s\"'`<>]+|\b(localhost|\d{1,3}(\.\d{1,3}){3}):\d+\S*")
# One slash does not make a path in a text, which may hold `/no_think`, `</answer>` or `and/or`.
_PATH_IN_TEXT = re.compile(r"(?<![\w<>)}\]./])(~|/[\w.@+-]+)(/[\w.@+-]+)+")


def public_settings(config: Config) -> dict[str, Any]:
    """Return the settings for a model card: the main ones and all that are not at their defaults, nested as in a file.

    Credentials, addresses, local folders and the strings in plug-ins' arguments are hidden.
    """
    settings = config.model_dump(mode="json", exclude_defaults=True, exclude=_PRIVATE_SECTIONS)
    resolved = config.resolved()
    for key in _MAIN_SETTINGS:
        section, _, name = key.partition(".")
        value = resolved[section][name] if name else resolved[section]
        if value is not None:
            settings = with_value(settings, key.split("."), value)
    settings = with_value(settings, ("loss", "routing"), config.loss.routing.as_text)
    in_order = {section: settings[section] for section in resolved if section in settings}
    return _redact(hide_secrets(in_order), key="", is_argument=False)


def public_name(name: str) -> str:
    """Shorten a local path to its last parts, such as `.../my-run/final`, so that it can be published.

    A URL is hidden altogether. A hub name, or a relative path without `..`, stays as it is.
    """
    if "://" in name:
        return _HIDDEN
    path = PurePosixPath(name)
    if not name.startswith(("/", "~")) and ".." not in path.parts:
        return name
    # `final` and `step-000200` would say nothing without their run's name.
    parts_to_keep = 1
    if re.fullmatch(r"final(\.step-\d+)?", path.name):
        parts_to_keep = 2
    elif path.parent.name == "checkpoints":
        parts_to_keep = 3
    parts_below_root = path.parts[1:]
    return "/".join(["...", *parts_below_root[-parts_to_keep:]])


def _redact(value: Any, key: str, is_argument: bool) -> Any:
    """Return a setting's value with addresses hidden and paths shortened, at any depth.

    `key` is the setting's name, which says whether a string is a path. `is_argument` is true inside a plug-in's
    `arguments`, where all strings are hidden.
    """
    if isinstance(value, list):
        return [_redact(item, key, is_argument) for item in value]
    if isinstance(value, dict):
        redacted = {}
        for name, item in value.items():
            redacted[_redact_text(name)] = _redact(item, name, is_argument or name == "arguments")
        return redacted
    if not isinstance(value, str):
        return value
    # Only a plug-in knows which of its texts is a key or a host, so just its numbers and flags are shown.
    if is_argument:
        return _HIDDEN
    return public_name(value) if key in _PATH_KEYS else _redact_text(value)


def _redact_text(text: str) -> str:
    """Hide the URLs and host addresses in free text, and shorten the local paths in it."""
    without_addresses = _ADDRESS.sub(_HIDDEN, text)
    return _PATH_IN_TEXT.sub(lambda match: public_name(match[0]), without_addresses)
