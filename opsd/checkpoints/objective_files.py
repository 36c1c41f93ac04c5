"""objectives.pt: the state of those objectives of a run that are torch modules.

It is separate from the student's weights, so code that loads a checkpoint as a model never sees it. In a checkpoint it
has the optimizer's state too. In the run folder it has only each module's final `state_dict`, by objective.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opsd.atomic_io import explaining_write_errors, partial_path, publish
from opsd.distributed import ReplicatedOptimizer, universal
from opsd.errors import as_user_error
from opsd.objectives import (
    ModuleState,
    ObjectiveModule,
    ObjectiveModules,
    load_module_state,
    module_state,
    parameter_shapes,
)

OBJECTIVES_FILE = "objectives.pt"


@dataclass(frozen=True)
class SavedModule:
    """One objective's module in a checkpoint."""

    state: ModuleState = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of the parameters in `state`
    optimizer: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by the name of each parameter that trains

    def difference_from(self, entry: ObjectiveModule | None) -> str:
        """Return a phrase for the first way in which a module's parameters differ from the saved ones, or "" if none.

        Names and shapes are compared. `entry` is None if the objective is not a module in this run.
        """
        if entry is None:
            return "had parameters, and is no longer a module of this run" if self.shapes else ""
        shapes = parameter_shapes(entry.module) if entry.saves_parameters or self.shapes else {}
        for name in sorted(shapes.keys() | self.shapes.keys()):
            if name not in shapes:
                return f"no longer has the parameter `{name}`"
            if name not in self.shapes:
                return f"has the new parameter `{name}`"
            if shapes[name] != self.shapes[name]:
                return f"has a parameter `{name}` of shape {shapes[name]}, which was {self.shapes[name]}"
        return ""

    def load_into(self, entry: ObjectiveModule) -> None:
        """Load the saved state into an objective's module. If it has parameters, later checkpoints keep them too."""
        with entry.plugin.reporting_failures():
            load_module_state(entry.module, self.state)
        entry.saves_parameters |= bool(self.shapes)


def objective_files(modules: ObjectiveModules, optimizer: ReplicatedOptimizer) -> dict[str, bytes]:
    """Serialize the objectives' modules and their optimizer state, as `{file name: content}` for a checkpoint."""
    trained = set(optimizer.parameters)
    saved = {}
    for objective, entry in modules.by_objective.items():
        parameters = dict(entry.module.named_parameters())
        saved[objective] = SavedModule(
            state=module_state(entry.module, entry.saves_parameters),
            shapes=parameter_shapes(entry.module) if entry.saves_parameters else {},
            optimizer={name: optimizer.state_of(weight) for name, weight in parameters.items() if weight in trained},
        )
    as_dictionaries = {objective: vars(module) for objective, module in saved.items()}
    return {OBJECTIVES_FILE: universal.serialize(as_dictionaries)}


def read_saved_modules(checkpoint: Path) -> dict[str, SavedModule]:
    """Read the objectives' modules from a checkpoint, by objective. A checkpoint without the file has none."""
    path = checkpoint / OBJECTIVES_FILE
    if not path.exists():
        return {}
    return {objective: SavedModule(**fields) for objective, fields in _load(path).items()}


def changed_modules(saved: Mapping[str, SavedModule], modules: ObjectiveModules) -> dict[str, str]:
    """Return a sentence about each objective whose module does not fit the saved one, by its name."""
    changes = {}
    for objective in dict.fromkeys([*saved, *modules.by_objective]):
        saved_module = saved.get(objective, SavedModule())
        difference = saved_module.difference_from(modules.by_objective.get(objective))
        if difference:
            changes[objective] = f"the objective {objective} {difference}"
    return changes


def write_final_modules(modules: ObjectiveModules, run_folder: Path) -> None:
    """Write each objective module's final `state_dict` into the run folder, since a run need not have a checkpoint."""
    states = {}
    for objective, entry in modules.by_objective.items():
        if state := module_state(entry.module, entry.saves_parameters):
            states[objective] = {name: _on_host(value) for name, value in state.items()}
    if states:
        with explaining_write_errors(run_folder):
            partial_path(run_folder / OBJECTIVES_FILE).write_bytes(universal.serialize(states))
            publish(run_folder / OBJECTIVES_FILE)


def read_final_modules(run_folder: Path, entries: Mapping[str, ObjectiveModule]) -> dict[str, SavedModule]:
    """Read the final state that a finished run has left for each of `entries`. It is empty where there is none."""
    path = run_folder / OBJECTIVES_FILE
    states = _load(path) if path.exists() else {}
    final = {}
    for objective, entry in entries.items():
        state = states.get(objective, {})
        parameter_names = state.keys() & parameter_shapes(entry.module).keys()
        shapes = {name: list(state[name].shape) for name in parameter_names}
        final[objective] = SavedModule(state, shapes)
    return final


def _on_host(value: Any) -> Any:
    """Return a copy of a tensor on the CPU, or any other value as it is."""
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


def _load(path: Path) -> dict[str, Any]:
    """Load an objectives.pt onto the CPU, or raise a `UserError`."""
    with as_user_error(f"Cannot read {path}"):
        return torch.load(path, map_location="cpu", weights_only=True)
