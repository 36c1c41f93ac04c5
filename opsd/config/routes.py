"""The `loss.routing` setting, which chooses a sample's objectives by its outcome: whether it was graded right.

A route maps the names of objectives to their weights in the loss.
"""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from opsd.config.fields import Name, PositiveAmount, Section

OBJECTIVES = ("distil", "grpo", "sft", "rlsd", "kl")
# Validation needs these few facts about the built-in objectives. All other code gets them from an objective's `Term`.
DIVERGENCE = "distil"  # the objective that `loss.beta`, `loss.top_k` and the like configure
DEMONSTRATION_OBJECTIVE = "sft"  # the objective that trains on the row's own reply instead of on samples
ADVANTAGE_OBJECTIVES = ("grpo", "rlsd")  # the objectives whose loss is zero where the advantage is zero

# A wrong sample's outcome is `wrong` if its group has a right sample, and `all_wrong` if it has none.
OUTCOMES = ("right", "wrong", "all_wrong")

PRESETS = {
    "opsd": dict.fromkeys(OUTCOMES, "distil"),
    "dyme": {"right": "grpo", "wrong": "grpo", "all_wrong": "sft"},
    "distil_on_wrong": {"right": "grpo", "wrong": "distil", "all_wrong": "distil"},
}


def _as_weights(route: Any) -> Any:
    """Expand the short forms of a route (`None`, one objective's name, or a list of names) to weights of 1."""
    if route is None:
        return {}
    if isinstance(route, str):
        route = [route]
    if isinstance(route, list):
        return {str(name): 1.0 for name in route}
    return route


Route = Annotated[dict[Name, PositiveAmount], BeforeValidator(_as_weights)]


class Routing(Section):
    """The objectives, with their weights, that train a sample of each outcome."""

    right: Route
    """These objectives train a right sample. Give a name, a list of names, or a mapping from names to weights."""
    wrong: Route
    """These objectives train a wrong sample whose group has a right one."""
    all_wrong: Route
    """These objectives train the samples of a group that has no right one."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, value: Any) -> Any:
        """Expand a preset's name, or a single route meant for all samples, into a route for each outcome."""
        if isinstance(value, str) and value in PRESETS:
            return PRESETS[value]
        is_weight_mapping = isinstance(value, dict) and value.keys().isdisjoint(OUTCOMES)
        if is_weight_mapping or isinstance(value, str | list):
            return dict.fromkeys(OUTCOMES, value)
        return value

    def weights_for(self, outcome: str) -> dict[str, float]:
        """Return the weight of each objective that trains a sample with this outcome, one of `OUTCOMES`."""
        return getattr(self, outcome)

    @property
    def objectives(self) -> dict[str, float]:
        """Every objective that some outcome uses, with its largest weight. Built-in objectives come first."""
        largest_weights: dict[str, float] = {}
        for outcome in OUTCOMES:
            for name, weight in self.weights_for(outcome).items():
                largest_weights[name] = max(weight, largest_weights.get(name, 0.0))
        built_in_weights = {name: largest_weights[name] for name in OBJECTIVES if name in largest_weights}
        return built_in_weights | largest_weights

    @property
    def as_text(self) -> str:
        """The shortest way to write this routing as a setting: a preset's name, an objective's name, or JSON."""
        for preset in PRESETS:
            if Routing.model_validate(preset) == self:
                return preset
        if self.depends_on_outcome:
            return json.dumps(self.model_dump(), sort_keys=True)

        route = self.right  # the same for every outcome
        is_single_unweighted = list(route.values()) == [1]
        if is_single_unweighted:
            return next(iter(route))
        return json.dumps(route, sort_keys=True)

    @property
    def off_policy_route(self) -> dict[str, float]:
        """The objectives and weights for a row's own reply when `loss.off_policy_share` uses it instead of samples.

        Such a reply has no advantage, so the objectives that need one are left out, and so is `sft`.
        """
        excluded = (*ADVANTAGE_OBJECTIVES, DEMONSTRATION_OBJECTIVE)
        return {name: weight for name, weight in self.objectives.items() if name not in excluded}

    @property
    def depends_on_outcome(self) -> bool:
        """Whether a sample's objectives or their weights depend on whether it was graded right."""
        return not self.right == self.wrong == self.all_wrong

    @property
    def needs_samples(self) -> bool:
        """Whether training has to sample from the student. Only a run that trains with `sft` alone does not."""
        return self.depends_on_outcome or self.objectives.keys() != {DEMONSTRATION_OBJECTIVE}

    @property
    def needs_advantages(self) -> bool:
        """Whether any outcome is routed to a built-in objective that uses advantages."""
        return any(name in ADVANTAGE_OBJECTIVES for name in self.objectives)
