"""The kinds of value that settings hold, and the base of their sections."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

BUILTIN_REWARDS = ("exact", "relaxed", "math", "chartqa", "anls", "vqa", "choice", "click", "format")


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
Name = Annotated[str, Field(min_length=1)]
Dtype = Literal["auto", "float32", "bfloat16"]
Part = Literal["vision_tower", "projector"]


def _known_reward(name: str) -> str:
    if name not in BUILTIN_REWARDS and not re.fullmatch(r"\w+(\.\w+)*[.:]\w+", name):
        raise ValueError(f"should be one of {', '.join(BUILTIN_REWARDS)}, or an import path such as module:function")
    return name


def _valid_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"should be a regular expression: {error}") from None
    return pattern


RewardName = Annotated[str, AfterValidator(_known_reward)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_valid_pattern)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
