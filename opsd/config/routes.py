"""Routing tables: for each outcome of a sample, the objectives that it is trained with."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, model_validator

from opsd.config.fields import PositiveAmount, Section

Objective = Literal["distil", "grpo", "sft", "rlsd"]
OBJECTIVES = get_args(Objective)
OUTCOMES = ("right", "wrong", "all_wrong")  # a wrong sample's group has a right one; an all_wrong sample's has none


def _everywhere(objective: str) -> dict[str, list[str]]:
    return {outcome: [objective] for outcome in OUTCOMES}


PRESETS = {
    "opsd": _everywhere("distil"),
    "sft": _everywhere("sft"),
    "grpo": _everywhere("grpo"),
    "rlsd": _everywhere("rlsd"),
    "dyme": {"right": ["grpo"], "wrong": ["grpo"], "all_wrong": ["sft"]},
    "distil_on_wrong": {"right": ["grpo"], "wrong": ["distil"], "all_wrong": ["distil"]},
}


def _as_weighted(given: Any) -> Any:
    """One objective needs no list, and a list has weights of 1."""
    listed = [] if given is None else [given] if isinstance(given, str) else given
    return dict.fromkeys(map(str, listed), 1.0) if isinstance(listed, list) else listed


Route = Annotated[dict[Objective, PositiveAmount], BeforeValidator(_as_weighted)]


class Routing(Section):
    right: Route
    """The objectives of a right sample: a name, a list, or names with weights."""
    wrong: Route
    """Those of a wrong sample, in a group that has a right one."""
    all_wrong: Route
    """Those of a sample in a group without a right one."""

    @model_validator(mode="before")
    @classmethod
    def _expand_preset(cls, given: Any) -> Any:
        if isinstance(given, str) and given not in PRESETS:
            raise ValueError(f"should be a table, or one of {', '.join(PRESETS)}")
        return PRESETS[given] if isinstance(given, str) else given

    def of(self, outcome: str) -> dict[str, float]:
        return getattr(self, outcome)

    @property
    def objectives(self) -> set[str]:
        return {objective for outcome in OUTCOMES for objective in self.of(outcome)}

    @property
    def depends_on_outcome(self) -> bool:
        return not self.right == self.wrong == self.all_wrong

    @property
    def needs_samples(self) -> bool:
        return self.depends_on_outcome or self.objectives != {"sft"}

    @property
    def needs_rewards(self) -> bool:
        return bool(self.objectives & {"grpo", "rlsd"})

    @property
    def needs_teacher(self) -> bool:
        return bool(self.objectives & {"distil", "rlsd"})
