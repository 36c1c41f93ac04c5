"""Reads a YAML file and `--section.key VALUE` overrides into a `Config`."""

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
from opsd.config.suggestions import describe_unknown, is_another_trainers
from opsd.config.training import EXCLUSIVE_PAIRS
from opsd.errors import UserError

_MAX_BYTES = 1_000_000
_MAX_NESTING = 32
_MERGED = (SECTIONS - {"callbacks"}) | {"student.lora", "loss.objectives", "reward.cases"}
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the recipes inside the package; a checkout has them beside it.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(name: str | None, arguments: Sequence[str] = (), *, needs_run: bool = True) -> Config:
    """Without `needs_run`, for a command that trains nothing, no model and no training rows need be named."""
    settings, overrides = {} if name is None else _read_yaml(_find(name)), dict(_parse_overrides(arguments))
    _drop_displaced_settings(settings, overrides)
    stand_ins = {} if needs_run else {"student.model": "unused", "data.train": "unused"}
    return build_config(settings, stand_ins | overrides)


def override_config(base: str | PathLike[str] | Mapping[str, Any] | Config, overrides: Mapping[str, Any]) -> Config:
    """Keys of `overrides` may be dotted. A mapping for a section changes only the keys that it has."""
    objects: Mapping[str, Any] = {}
    if isinstance(base, Config):
        settings, objects = base.model_dump(exclude_unset=True), base.objects
    elif isinstance(base, Mapping):
        settings = dict(base)
    elif isinstance(base, str | PathLike):
        settings = _read_yaml(_find(fspath(base)))
    else:
        raise UserError(f"The config should be a path, a mapping or an opsd.Config, not a {type(base).__name__}.")
    dotted = dict(_dotted(overrides))
    _drop_displaced_settings(settings, dotted)
    return build_config(settings, dotted, objects)


def build_config(
    settings: Mapping[str, Any], overrides: Mapping[str, Any], objects: Mapping[str, Any] | None = None
) -> Config:
    """Validates nested `settings` with `overrides`, whose keys are dotted, laid over them."""
    # An empty section reads as null. Required ones are kept, so that the error names their missing key.
    merged: dict[str, Any] = {"student": {}, "data": {}}
    merged |= {key: value for key, value in settings.items() if value is not None or key not in SECTIONS}
    for key, value in overrides.items():
        merged = with_value(merged, key.split("."), value)
    try:
        return Config.model_validate(merged, context=objects)
    except ValidationError as error:
        raise UserError("\n".join(map(_describe, error.errors()))) from None


def _dotted(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in overrides.items():
        key = f"{prefix}{name}"
        # A name that holds a dot, such as an import path, cannot be part of a dotted key.
        has_keys = isinstance(value, Mapping) and value and not any("." in str(each) for each in value)
        yield from _dotted(value, f"{key}.") if has_keys and generic_key(key) in _MERGED else [(key, value)]


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.name == name:
        for recipe in (RECIPES / name, RECIPES / f"{name}.yaml"):
            if recipe.is_file():
                return recipe
    recipes = ", ".join(sorted(recipe.name for recipe in RECIPES.glob("*.yaml")))
    raise UserError(f"--config {name}: no such file. The built-in recipes are {recipes}.")


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would drop a setting without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a key that is written twice. Later, a mapping also holds the keys that `<<` merges into it."""
        node = super().compose_mapping_node(anchor)
        written: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in written:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                written.add(key.value)
        return node


# YAML 1.1 reads 1e-5 as text, which a processor's settings would pass on as it is.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)


def _require_modest(settings: Any, path: Path) -> None:
    """With aliases, a few lines can stand for millions of values, or hold themselves."""
    waiting = [(settings, 0)]
    for _ in range(_MAX_BYTES // 10):
        if not waiting:
            return
        node, depth = waiting.pop()
        if depth > _MAX_NESTING:
            break
        if isinstance(node, dict | list):
            waiting += [(child, depth + 1) for child in (node.values() if isinstance(node, dict) else node)]
    raise UserError(f"{path} is nested too deeply, or its aliases repeat too much.")


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise UserError(f"{path} is larger than a config's limit of {_MAX_BYTES:,} bytes. Is it a data file?")
        settings = yaml.load(raw.decode(json.detect_encoding(raw)), _Loader)
        _require_modest(settings, path)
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
    remaining = list(arguments)
    while remaining:
        flag, equals, text = remaining.pop(0).partition("=")
        if is_another_trainers(theirs := flag.lstrip("-+")):  # it may come without a value, or with several
            raise UserError("\n".join(map(describe_unknown, _other_trainers_keys(theirs, remaining))))
        if not flag.startswith("--"):
            raise UserError(f"Unexpected argument {flag}. A setting is given as --section.key VALUE.")
        if not equals:
            if not remaining or remaining[0].startswith("--"):
                raise UserError(f"{flag} needs a value.")
            text = remaining.pop(0)
        key = flag.removeprefix("--")
        try:
            yield key, text if _holds_text(key, text) else yaml.load(text, _Loader)
        except (ValueError, RecursionError, yaml.YAMLError):
            raise UserError(f"{flag}: {text!r} is not a valid YAML value.") from None


def _other_trainers_keys(first: str, words: Sequence[str]) -> list[str]:
    """All of a pasted command's, so that one error translates it."""
    flags = [first, *(word for word in words if word.startswith("--") or "=" in word)]
    return list(filter(is_another_trainers, dict.fromkeys(flag.partition("=")[0].lstrip("-+") for flag in flags)))


def _holds_text(key: str, text: str) -> bool:
    """Text is taken as typed: YAML would read the template `Hint: {{ hint }}` as a mapping, and `007` as 7."""
    if key in ("data.train", "data.eval", "eval.retain"):
        return text != "null" and not text.startswith(("[", "{"))
    field = FIELDS.get(generic_key(key))
    return text != "null" and field is not None and field.annotation in (str, Name | None, Pattern | None)


def _drop_displaced_settings(settings: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """`--train.epochs 2` takes the place of the file's `steps`, and likewise for the other pairs."""
    pairs = [("train", first, second) for first, second in EXCLUSIVE_PAIRS] + [("data", "eval", "eval_fraction")]
    for section, *pair in pairs:
        for given, displaced in (pair, pair[::-1]):
            if isinstance(settings.get(section), dict) and overrides.get(f"{section}.{given}") not in (None, [], ()):
                settings[section] = {key: value for key, value in settings[section].items() if key != displaced}


def _describe(error: ErrorDetails) -> str:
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
    if generic_key(key) == "teacher" != key:
        problem = problem.replace("teacher.", f"{key}.")
    if not key or (generic_key(key) in SECTIONS and error["type"] == "value_error"):
        return problem if problem.endswith("?") else f"{problem}."
    return f"{key} {problem} (got {error['input']!r})."
