"""The validated value types that settings use, and the base class of every section."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    JsonValue,
    ValidationError,
    WrapValidator,
    model_validator,
)

ENVIRONMENT_REWARD = "environment"  # what an environment's `get_reward` returns
BUILTIN_REWARDS = (
    "exact",
    "relaxed",
    "math",
    "chartqa",
    "anls",
    "vqa",
    "choice",
    "click",
    "code",
    "react",
    "format",
    ENVIRONMENT_REWARD,
)


def _refuse_bool(value: Any) -> Any:
    """Reject a boolean where a number is expected: YAML parses `no` and `on` as booleans, which pass for 0 and 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


NUMBER = BeforeValidator(_refuse_bool)
Count = Annotated[int, Field(ge=0), NUMBER]
PositiveCount = Annotated[int, Field(gt=0), NUMBER]
Amount = Annotated[float, Field(ge=0), NUMBER]
PositiveAmount = Annotated[float, Field(gt=0), NUMBER]
Decay = Annotated[float, Field(ge=0, lt=1), NUMBER]
Timeout = Annotated[float, Field(gt=0, le=86400), NUMBER]
Retries = Annotated[int, Field(ge=0, le=100), NUMBER]
Name = Annotated[str, Field(min_length=1)]
Dtype = Literal["auto", "float32", "bfloat16"]
FreezablePart = Literal["vision_tower", "projector"]


def _or_auto(description: str) -> WrapValidator:
    """Return a validator that reports an invalid value of a union with `"auto"` in a single message.

    pydantic would otherwise report one error for each member of the union. `description` names the other member, as in
    "true or false".
    """

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be {description}, or auto") from None

    return WrapValidator(check)


CountOrAuto = Annotated[PositiveCount | Literal["auto"], _or_auto("a whole number above 0")]
FlagOrAuto = Annotated[bool | Literal["auto"], _or_auto("true or false")]


def as_list(value: Any) -> Sequence[Any]:
    """Return a setting's value as a sequence: `None` becomes an empty list, and a single entry a list of one."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return value
    return [value]


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form `module:attribute` or `module.attribute`, without importing it."""
    return re.fullmatch(r"\w+(\.\w+)*[.:]\w+", name) is not None


def _validate_plugin_name(name: str, built_in: Sequence[str] = ()) -> str:
    """Return `name` if it is in `built_in` or is an import path, and raise a `ValueError` otherwise."""
    if name not in built_in and not is_import_path(name):
        alternatives = f"one of {', '.join(built_in)}, or " if built_in else ""
        raise ValueError(f"should be {alternatives}an import path such as module:function")
    return name


def _validate_pattern(pattern: str) -> str:
    """Return `pattern` if it compiles as a regular expression, and raise a `ValueError` otherwise."""
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"should be a regular expression: {error}") from None
    return pattern


def _normalize_server_url(url: str) -> str:
    """Validate a vLLM server's address, and return it with a scheme and without a trailing `/` or `/v1`.

    OpenAI's clients expect the `/v1`, so users often include it, but most of the server's routes are not under it.
    """
    address = url.strip()
    if "://" not in address:
        address = f"http://{address}"
    try:
        HttpUrl(address)
    except ValueError:
        raise ValueError("should be an address such as http://127.0.0.1:8000") from None
    return address.rstrip("/").removesuffix("/v1")


Url = Annotated[str, AfterValidator(_normalize_server_url)]
ImportPath = Annotated[str, AfterValidator(lambda name: _validate_plugin_name(name))]
RewardName = Annotated[str, AfterValidator(lambda name: _validate_plugin_name(name, BUILTIN_REWARDS))]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_validate_pattern)]


class Section(BaseModel):
    """The base class of a group of settings, which is immutable and rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class NamedSection(Section):
    """A section that can be written as a bare string, which is short for `{name: string}`."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        """Expand a bare string into a mapping with that `name`."""
        return {"name": value} if isinstance(value, str) else value


class PluginSettings(NamedSection):
    """A plug-in (a function or class that opsd calls), with its keyword arguments."""

    name: Name
    """This names the function or class."""
    arguments: dict[Name, JsonValue] | None = None
    """These keyword arguments are passed to each call of a function, or to the constructor of a class."""


def plugin_among(*built_in: str) -> AfterValidator:
    """Return a validator that accepts a plug-in only if its name is one of `built_in` or an import path."""

    def check(plugin: PluginSettings | None) -> PluginSettings | None:
        if plugin:
            _validate_plugin_name(plugin.name, built_in)
        return plugin

    return AfterValidator(check)
