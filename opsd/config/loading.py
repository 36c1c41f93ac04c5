"""Loading of a `Config` from a YAML file, with overrides from the command line or from Python."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from opsd.config.fields import Name, Pattern
from opsd.config.keys import FIELDS, SECTIONS, generic_key, with_value
from opsd.config.schema import Config
from opsd.config.suggestions import describe_unknown, is_other_trainers_key
from opsd.config.training import EXCLUSIVE_PAIRS
from opsd.errors import UserError

_MAX_BYTES = 1_000_000
_MAX_VALUES = _MAX_BYTES // 10
_MAX_NESTING = 32
# A mapping given for one of these changes only the keys that it has. Any other setting is replaced whole.
_MERGED_SECTIONS = (SECTIONS - {"callbacks"}) | {"student.lora", "loss.objectives", "reward.cases"}
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the recipes inside the package; a checkout has them beside it.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(name: str | None, arguments: Sequence[str] = (), *, needs_run: bool = True) -> Config:
    """Load a YAML config file, apply command-line overrides to it, and validate the result.

    Args:
        name: The file's path or a built-in recipe's name. With `None`, all settings come from `arguments`.
        arguments: Command-line words of the form `--section.key VALUE` or `--section.key=VALUE`.
        needs_run: Pass `False` for a command that trains nothing. `student.model` and `data.train`, which are otherwise
            required, then get placeholders unless `arguments` sets them.

    Raises:
        UserError: If the file cannot be read, or a setting is unknown or invalid.
    """
    settings = {} if name is None else _read_yaml(_find_config_file(name))
    overrides = dict(_parse_overrides(arguments))
    _drop_displaced_settings(settings, overrides)
    placeholders = {} if needs_run else {"student.model": "unused", "data.train": "unused"}
    return build_config(settings, placeholders | overrides)


def override_config(base: str | PathLike[str] | Mapping[str, Any] | Config, overrides: Mapping[str, Any]) -> Config:
    """Return a validated `Config` made of `base` with `overrides` applied, as the Python API takes them.

    Args:
        base: A YAML file's path, a built-in recipe's name, nested settings or a `Config`. It is not modified.
        overrides: Values by key, which may be dotted. A mapping given for a section changes only the keys that it has.
    """
    objects: Mapping[str, Any] = {}
    if isinstance(base, Config):
        settings = base.model_dump(exclude_unset=True)
        objects = base.objects
    elif isinstance(base, Mapping):
        settings = dict(base)
    elif isinstance(base, str | PathLike):
        settings = _read_yaml(_find_config_file(fspath(base)))
    else:
        raise UserError(f"The config should be a path, a mapping or an opsd.Config, not a {type(base).__name__}.")

    dotted_overrides = dict(_flatten_overrides(overrides))
    _drop_displaced_settings(settings, dotted_overrides)
    return build_config(settings, dotted_overrides, objects)


def build_config(
    settings: Mapping[str, Any], overrides: Mapping[str, Any], objects: Mapping[str, Any] | None = None
) -> Config:
    """Apply `overrides`, whose keys are dotted, to the nested `settings`, and validate the result as a `Config`.

    `objects` maps names that occur in the settings to the Python objects that they stand for.

    Raises:
        UserError: With one line for each invalid setting.
    """
    # The required sections always exist, so that the error names the missing key and not the whole section.
    merged: dict[str, Any] = {"student": {}, "data": {}}
    for key, value in settings.items():
        is_empty_section = value is None and key in SECTIONS  # YAML parses an empty section as null
        if not is_empty_section:
            merged[key] = value
    for key, value in overrides.items():
        merged = with_value(merged, key.split("."), value)

    try:
        return Config.model_validate(merged, context=objects)
    except ValidationError as error:
        problems = [_describe_error(details) for details in error.errors()]
        raise UserError("\n".join(problems)) from None


def _flatten_overrides(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each override under its dotted key, splitting a mapping for a section into one override for each key."""
    for name, value in overrides.items():
        key = f"{prefix}{name}"
        is_filled_mapping = isinstance(value, Mapping) and bool(value)
        # A name that contains a dot, such as an import path, cannot be part of a dotted key.
        can_split = is_filled_mapping and not any("." in str(subkey) for subkey in value)
        if can_split and generic_key(key) in _MERGED_SECTIONS:
            yield from _flatten_overrides(value, f"{key}.")
        else:
            yield key, value


def _find_config_file(name: str) -> Path:
    """Return the file at the path `name`, or else the built-in recipe of that name, or raise a `UserError`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    is_bare_name = path.name == name
    if is_bare_name:
        for recipe in (RECIPES / name, RECIPES / f"{name}.yaml"):
            if recipe.is_file():
                return recipe
    recipes = ", ".join(sorted(recipe.name for recipe in RECIPES.glob("*.yaml")))
    raise UserError(f"--config {name}: no such file. The built-in recipes are {recipes}.")


class _Loader(yaml.SafeLoader):
    """A YAML loader that rejects duplicate keys. PyYAML keeps the last, which would silently drop a setting."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Compose a mapping as PyYAML does, but raise a YAML error if it has the same key twice.

        The check cannot wait for construction, when a mapping also contains the keys that `<<` merges into it.
        """
        node = super().compose_mapping_node(anchor)
        seen_keys: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return node


# Parse 1e-5 as a float. YAML 1.1 makes it a string, which untyped settings such as `processor` would pass on.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)


def _require_bounded_size(settings: Any, path: Path) -> None:
    """Raise a `UserError` if the YAML parsed from `path` is nested too deeply or expands to too many values.

    The file's size is no bound: with aliases, a few lines can stand for millions of values, or contain themselves.
    """
    stack = [(settings, 0)]
    for _ in range(_MAX_VALUES):
        if not stack:
            return
        node, depth = stack.pop()
        if depth > _MAX_NESTING:
            break
        if isinstance(node, dict | list):
            children = node.values() if isinstance(node, dict) else node
            stack += [(child, depth + 1) for child in children]
    raise UserError(f"{path} is nested too deeply, or its aliases repeat too much.")


def _read_yaml(path: Path) -> dict[str, Any]:
    """Read a config file into nested settings, or raise a `UserError` that says why it is not a YAML mapping."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise UserError(f"{path} is larger than a config's limit of {_MAX_BYTES:,} bytes. Is it a data file?")
        text = content.decode(json.detect_encoding(content))
        settings = yaml.load(text, _Loader)
        _require_bounded_size(settings, path)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as UTF-8 YAML: {error}") from None

    if settings is None:
        return {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} should hold `key: value` settings, not a {type(settings).__name__}.")
    return settings


def _parse_overrides(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the parsed value of each `--key VALUE` or `--key=VALUE` on a command line."""
    remaining = list(arguments)
    while remaining:
        flag, equals_sign, text = remaining.pop(0).partition("=")

        # Look for another trainer's flag first, since it may have no dashes, no value or several values.
        bare_flag = flag.lstrip("-+")
        if is_other_trainers_key(bare_flag):
            foreign_keys = _other_trainers_keys(bare_flag, remaining)
            raise UserError("\n".join(describe_unknown(key) for key in foreign_keys))

        if not flag.startswith("--"):
            raise UserError(f"Unexpected argument {flag}. A setting is given as --section.key VALUE.")
        if not equals_sign:
            if not remaining or remaining[0].startswith("--"):
                raise UserError(f"{flag} needs a value.")
            text = remaining.pop(0)

        key = flag.removeprefix("--")
        try:
            value = text if _is_literal_text(key, text) else yaml.load(text, _Loader)
        except (ValueError, RecursionError, yaml.YAMLError):
            raise UserError(f"{flag}: {text!r} is not a valid YAML value.") from None
        yield key, value


def _other_trainers_keys(first_key: str, later_words: Sequence[str]) -> list[str]:
    """Return every distinct key of TRL, verl or ms-swift on a command line, so that one error can translate all."""
    later_flags = [word for word in later_words if word.startswith("--") or "=" in word]
    keys = [flag.partition("=")[0].lstrip("-+") for flag in [first_key, *later_flags]]
    return [key for key in dict.fromkeys(keys) if is_other_trainers_key(key)]


def _is_literal_text(key: str, text: str) -> bool:
    """Return whether the command-line value `text` of the setting `key` is used as typed, and not parsed as YAML.

    That is so for string settings, since YAML would parse the template `Hint: {{ hint }}` as a mapping, and `007` as 7.
    """
    if text == "null":
        return False
    if key in ("data.train", "data.eval", "eval.retain"):
        return not text.startswith(("[", "{"))
    field = FIELDS.get(generic_key(key))
    return field is not None and field.annotation in (str, Name | None, Pattern | None)


def _drop_displaced_settings(settings: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Remove from `settings`, in place, each setting that is mutually exclusive with one of the `overrides`.

    For example, `--train.epochs 2` replaces the file's `train.steps` instead of conflicting with it.
    """
    exclusive_pairs = [("train", first, second) for first, second in EXCLUSIVE_PAIRS]
    exclusive_pairs.append(("data", "eval", "eval_fraction"))
    for section, first, second in exclusive_pairs:
        if not isinstance(settings.get(section), dict):
            continue
        for overridden, displaced in ((first, second), (second, first)):
            if overrides.get(f"{section}.{overridden}") not in (None, [], ()):
                settings[section] = {key: value for key, value in settings[section].items() if key != displaced}


def _describe_error(error: ErrorDetails) -> str:
    """Reword one of pydantic's validation errors as a message that names the setting by its dotted key."""
    key = ".".join(str(part) for part in error["loc"])
    if error["type"] == "extra_forbidden":
        if key in FIELDS:
            return f"{key}: write it as nested keys, not as one key with a dot."
        return describe_unknown(key, error["input"])
    if error["type"] == "missing":
        return f"{key} is required."
    if error["type"] == "model_type":
        return f"{key} should hold `key: value` settings (got {error['input']!r})."

    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").replace("tuple", "list")
    is_named_teacher = generic_key(key) == "teacher" and key != "teacher"
    if is_named_teacher:
        problem = problem.replace("teacher.", f"{key}.")

    # The validator of a whole section, or of the whole config, names the settings in its message.
    is_from_section = generic_key(key) in SECTIONS and error["type"] == "value_error"
    if not key or is_from_section:
        return problem if problem.endswith("?") else f"{problem}."
    return f"{key} {problem} (got {error['input']!r})."
