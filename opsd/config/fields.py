"""The kinds of value that settings hold, and the base of their sections."""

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
    *("exact", "relaxed", "math", "chartqa", "anls", "vqa", "choice", "click", "code", "react", "format"),
    ENVIRONMENT_REWARD,
)


def _refuse_bool(value: Any) -> Any:
    # YAML reads `no` and `on` as booleans, which would otherwise pass for 0 and 1.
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
Part = Literal["vision_tower", "projector"]


def _or_auto(kind: str) -> WrapValidator:
    """One message, where pydantic would give one for each member of the union."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be {kind}, or auto") from None

    return WrapValidator(check)


CountOrAuto = Annotated[PositiveCount | Literal["auto"], _or_auto("a whole number above 0")]
FlagOrAuto = Annotated[bool | Literal["auto"], _or_auto("true or false")]


def as_list(given: Any) -> Sequence[Any]:
    """One entry needs no list."""
    return [] if given is None else given if isinstance(given, list | tuple) else [given]


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*[.:]\w+", name) is not None


def _known_name(name: str, built_in: Sequence[str] = ()) -> str:
    if name not in built_in and not is_import_path(name):
        others = f"one of {', '.join(built_in)}, or " if built_in else ""
        raise ValueError(f"should be {others}an import path such as module:function")
    return name


def _valid_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"should be a regular expression: {error}") from None
    return pattern


def _server_address(url: str) -> str:
    """Without the `/v1` that OpenAI's clients want, since most routes lie beside it."""
    whole = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        HttpUrl(whole)
    except ValueError:
        raise ValueError("should be an address such as http://127.0.0.1:8000") from None
    return whole.rstrip("/").removesuffix("/v1")


Url = Annotated[str, AfterValidator(_server_address)]
ImportPath = Annotated[str, AfterValidator(lambda name: _known_name(name))]
RewardName = Annotated[str, AfterValidator(lambda name: _known_name(name, BUILTIN_REWARDS))]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_valid_pattern)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class NamedSection(Section):
    """One that has nothing but its `name` needs no mapping."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class PluginSettings(NamedSection):
    name: Name
    """The function or class."""
    arguments: dict[Name, JsonValue] | None = None
    """Keywords for each call of a function, or for making a class."""


def plugin_among(*built_in: str) -> AfterValidator:
    def check(plugin: PluginSettings | None) -> PluginSettings | None:
        if plugin:
            _known_name(plugin.name, built_in)
        return plugin

    return AfterValidator(check)
