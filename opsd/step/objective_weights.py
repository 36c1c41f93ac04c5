"""The training of objectives that are `nn.Module`s, whose parameters learn alongside the student's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opsd.checkpoints import SavedModule, objective_files
from opsd.config import TrainSettings
from opsd.distributed import ReplicatedOptimizer, World
from opsd.objectives import ModuleSnapshot, ObjectiveModules, share_buffers


class ObjectiveTrainer:
    """The parameters and the optimizer of the objectives that are modules. Each rank has an identical, whole copy.

    Every rank must call the same methods, except for `files`. In a run without such objectives, they do nothing.
    """

    def __init__(self, modules: ObjectiveModules, settings: TrainSettings, world: World) -> None:
        """Give every rank the main rank's initial parameters, and create their optimizer."""
        self.modules = modules
        self._world = world
        self._has_several_updates = settings.updates_per_step > 1
        # A user's script creates its module on each rank, and may not have seeded the ranks alike.
        for entry in modules.by_objective.values():
            if entry.saves_parameters:
                for parameter in entry.module.parameters():
                    world.broadcast(parameter.detach())
        self._optimizer = ReplicatedOptimizer(modules.parameters, settings, world)

    def restore(self, saved: Mapping[str, SavedModule]) -> None:
        """Load the modules' values and optimizer state from a checkpoint's entries, which are keyed by objective.

        A parameter that was frozen when the checkpoint was saved starts without optimizer moments.
        """
        trained_parameters = set(self.modules.parameters)
        for objective, entry in self.modules.by_objective.items():
            if objective not in saved:
                continue
            saved_module = saved[objective]
            saved_module.load_into(entry)
            for name, parameter in entry.module.named_parameters():
                if parameter in trained_parameters:
                    self._optimizer.load_state(parameter, saved_module.optimizer.get(name))

    def files(self) -> dict[str, bytes]:
        """Serialize the modules and their optimizer state for a checkpoint, and return the contents by file name."""
        return objective_files(self.modules, self._optimizer)

    def reduce_gradients(self) -> float:
        """Sum the parameters' gradients of this update over the ranks, and return their norm."""
        return self._optimizer.reduce(self.modules.take_gradients())

    def step(self, learning_rate: float, total_norm: float) -> None:
        """Take an optimizer step, clipping by `total_norm`, the joint norm of these gradients and the student's."""
        self._optimizer.step(learning_rate, total_norm)

    def share_buffers(self) -> None:
        """Copy the main rank's module buffers to every rank. Those are the buffers that a checkpoint saves."""
        if self._world.size == 1:
            return
        for entry in self.modules.by_objective.values():
            share_buffers(entry.module, self._world)

    @contextmanager
    def rollback_on_error(self) -> Iterator[None]:
        """Roll the modules back if the step inside this context fails or is stopped.

        Their state is then that of the previous step, which can still be saved as a checkpoint.
        """
        self.share_buffers()
        buffer_snapshot = ModuleSnapshot()
        for entry in self.modules.by_objective.values():
            buffer_snapshot.add(entry.module, with_parameters=False)

        # Each optimizer state includes the parameter's value. With one update no copy is needed, since an objective
        # cannot fail after the parameters have changed.
        optimizer_states = {}
        if self._has_several_updates:
            for parameter in self.modules.parameters:
                state = self._optimizer.state_of(parameter)
                optimizer_states[parameter] = {key: tensor.to("cpu", copy=True) for key, tensor in state.items()}

        try:
            yield
        except BaseException:
            buffer_snapshot.restore()
            for parameter, saved_state in optimizer_states.items():
                self._optimizer.load_state(parameter, saved_state)
            raise
