"""The student and its teachers, loaded and ready for a step."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from opsd.alignment import SAME_IDS, Bridge
from opsd.config import Config
from opsd.distributed import Engine, World
from opsd.evaluation import DivergenceMeter, DriftMeter
from opsd.models import Backbone, Family
from opsd.objectives import DivergenceKernels, Student
from opsd.plugins import STUDENT
from opsd.preprocessing import Retained
from opsd.rollout import RolloutEngine, Vocabulary
from opsd.teacher import EMA, ServedTeacher, Teacher


@dataclass(frozen=True)
class Models:
    """All of a run's loaded models. Teachers are keyed by role: `teacher` or `teachers.NAME`.

    Attributes:
        student: The module that the DDP or ZeRO engine trains.
        rollout_engine: Samples from the student in this process.
        vocabulary: The student's vocabulary, as the sampler uses it.
        exported: The transformers or PEFT model that shares the student's weights, for saving them.
        fingerprints: The hashes of the models' initial weights, by the setting that names each model.
        width: How many logits the loss uses, which is the size of the narrowest LM head that it compares.
        teachers: The teachers that run in this process. Only those that the run uses are loaded.
        served: The teachers that run on vLLM servers.
        teacher_engines: The rollout engines that sample from local teachers.
        emas: The updaters of the teachers that follow the student.
        streamed: Opens a context in which the student gathers its ZeRO-3 shards one module at a time.
        large_weights: The weights that are gathered in that way.
        fusion: The loss's compiled functions, which are kept for the whole run.
    """

    student: Student
    rollout_engine: RolloutEngine
    vocabulary: Vocabulary
    exported: Any
    fingerprints: dict[str, str]
    width: int
    teachers: dict[str, Teacher]
    served: Mapping[str, ServedTeacher]
    teacher_engines: dict[str, RolloutEngine]
    emas: list[EMA]
    streamed: Callable[[], ExitStack]
    large_weights: set[Tensor]
    fusion: DivergenceKernels = field(default_factory=DivergenceKernels)

    @property
    def all_teachers(self) -> dict[str, Teacher | ServedTeacher]:
        """The local and the served teachers, by role."""
        return {**self.teachers, **self.served}

    @property
    def families(self) -> dict[str, Family]:
        """The family of the student and of each teacher, by role. A local model's is taken from its backbone."""
        families = {STUDENT: self.student.network.family}
        families |= {role: teacher.backbone.family for role, teacher in self.teachers.items()}
        families |= {role: teacher.family for role, teacher in self.served.items()}
        return families

    @property
    def bridges(self) -> dict[str, Bridge]:
        """The mapping from the student's token ids to each model's, by role. The student's is the identity."""
        teacher_bridges = {role: teacher.bridge for role, teacher in self.all_teachers.items()}
        return {STUDENT: SAME_IDS} | teacher_bridges

    @property
    def backbones(self) -> list[Backbone]:
        """The student's backbone, then those of the local teachers."""
        teacher_backbones = [teacher.backbone for teacher in self.teachers.values()]
        return [self.student.network, *teacher_backbones]

    def context_length(self, role: str) -> int:
        """Return the most tokens that a model can score. A served teacher is also limited by its servers."""
        if role in self.served:
            return self.served[role].context_length
        return self.families[role].context_length

    def release_images(self) -> None:
        """Have every local model drop the image features that it has cached for this step."""
        for backbone in self.backbones:
            backbone.release_images()

    def divergence_meter(self, roles: Collection[str], config: Config, world: World) -> DivergenceMeter:
        """Create the meter of `eval/divergence`, the student's held-out divergence from the teachers in `roles`."""
        student = self.student.network
        teachers = {role: teacher for role, teacher in self.all_teachers.items() if role in roles}
        teacher_widths = [teacher.loss_width(self.width) for teacher in teachers.values()]
        return DivergenceMeter(
            student=student,
            family=student.family.with_template_kwargs(config.eval.chat_template_kwargs),
            teachers=teachers,
            width=min([self.width, *teacher_widths]),
            settings=config.loss,
            token_budget=config.train.token_budget,
            world=world,
            teacher_settings=config.all_teachers,
        )

    def drift_meter(self, retained: Retained, config: Config, world: World) -> DriftMeter:
        """Create the meter of `eval/drift`, the KL from the initial student to the current one on `eval.retain`."""
        return DriftMeter(
            student=self.student.network,
            initial=self.teachers[retained.initial.role],
            pretrained=retained.initial,
            example_at=retained.prompts.at_largest_image_budget,
            count=len(retained.prompts),
            config=config,
            world=world,
        )

    @contextmanager
    def student_outside_lockstep(self, engine: Engine, gathered: bool) -> Iterator[None]:
        """Let the student run outside the engine's lockstep, so that ranks can run different numbers of forward passes.

        Every rank must enter this context.

        Args:
            engine: The DDP or ZeRO engine.
            gathered: Under ZeRO-3, whether to gather all of the student's weights at once. Otherwise its large weights
                are gathered one module at a time, and the forward passes must run inside `World.sync_errors`.
        """
        if gathered:
            with engine.gathered_parameters():
                yield
        else:
            with engine.gathered_parameters(but=self.large_weights), self.streamed():
                yield
