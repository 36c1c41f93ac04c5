"""Routing tables: for each outcome of a sample, the objectives that it is trained with."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from opsd.config.fields import Name, PositiveAmount, Section

OBJECTIVES = ("distil", "grpo", "sft", "rlsd", "kl")
# What the settings must know of the built-in objectives to check themselves. All other code asks a `Term`.
DIVERGENCE = "distil"  # the one that `loss.beta`, `loss.top_k` and the like describe
ON_DEMONSTRATION = "sft"  # trains on the row's own reply, and not on the samples
BY_ADVANTAGE = ("grpo", "rlsd")  # their loss is zero where the advantage is
OUTCOMES = ("right", "wrong", "all_wrong")  # a wrong sample's group has a right one; an all_wrong sample's has none

PRESETS = {
    "opsd": dict.fromkeys(OUTCOMES, "distil"),
    "dyme": {"right": "grpo", "wrong": "grpo", "all_wrong": "sft"},
    "distil_on_wrong": {"right": "grpo", "wrong": "distil", "all_wrong": "distil"},
}


def _as_weighted(given: Any) -> Any:
    """One objective needs no list, and a list has weights of 1."""
    listed = [] if given is None else [given] if isinstance(given, str) else given
    return dict.fromkeys(map(str, listed), 1.0) if isinstance(listed, list) else listed


Route = Annotated[dict[Name, PositiveAmount], BeforeValidator(_as_weighted)]


class Routing(Section):
    right: Route
    """The objectives of a right sample: a name, a list, or names with weights."""
    wrong: Route
    """Those of a wrong sample, in a group that has a right one."""
    all_wrong: Route
    """Those of a sample in a group without a right one."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: Any) -> Any:
        """A preset, or one route for every outcome."""
        if isinstance(given, str) and given in PRESETS:
            return PRESETS[given]
        is_route = isinstance(given, str | list) or (isinstance(given, dict) and given.keys().isdisjoint(OUTCOMES))
        return dict.fromkeys(OUTCOMES, given) if is_route else given

    def of(self, outcome: str) -> dict[str, float]:
        return getattr(self, outcome)

    @property
    def objectives(self) -> dict[str, float]:
        """Each one's largest weight. The built-in ones come first."""
        routes = [self.of(outcome) for outcome in OUTCOMES]
        names = [
            name
            for name in (*OBJECTIVES, *(name for route in routes for name in route))
            if any(name in route for route in routes)
        ]
        return {name: max(route.get(name, 0.0) for route in routes) for name in names}

    @property
    def as_text(self) -> str:
        """The shortest way to write it in the settings."""
        if preset := next((name for name in PRESETS if Routing.model_validate(name) == self), None):
            return preset
        if not self.depends_on_outcome and list(self.right.values()) == [1]:
            return next(iter(self.right))
        return json.dumps(self.model_dump() if self.depends_on_outcome else self.right, sort_keys=True)

    @property
    def off_policy_route(self) -> dict[str, float]:
        """The route of a demonstration that stands in for the samples. It has no advantage."""
        excluded = (*BY_ADVANTAGE, ON_DEMONSTRATION)
        return {name: weight for name, weight in self.objectives.items() if name not in excluded}

    @property
    def depends_on_outcome(self) -> bool:
        return not self.right == self.wrong == self.all_wrong

    @property
    def needs_samples(self) -> bool:
        return self.depends_on_outcome or self.objectives.keys() != {ON_DEMONSTRATION}

    @property
    def needs_advantages(self) -> bool:
        return any(name in BY_ADVANTAGE for name in self.objectives)
