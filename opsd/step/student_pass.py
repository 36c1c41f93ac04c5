"""The student's pass without gradient, and all that a step may want of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opsd.batching import micro_batches_needed, pack, plan_micro_batches
from opsd.config import Config
from opsd.distributed import Engine, World
from opsd.objectives import likeliest_ids, logprobs_and_entropy, loss_ids, policy_temperature, token_logprobs
from opsd.step.loaded_models import Models
from opsd.step.meter import StepMeter
from opsd.step.samples import Logprobs
from opsd.types import Group, MicroBatch, Target, filter_targets, targets_of


@dataclass(frozen=True)
class StudentRequest:
    """The samples for which each result of the student's pass is wanted, by their indices."""

    policy_logprobs: Collection[int] = ()
    with_entropy: bool = False  # beside `policy_logprobs`
    sampler_log_ratios: Collection[int] = ()
    sharing_logprobs: Collection[int] = ()
    top_k: Collection[int] = ()

    def includes(self, target: Target) -> bool:
        index = target.sample.index
        wanted = (self.policy_logprobs, self.sampler_log_ratios, self.sharing_logprobs, self.top_k)
        return any(index in indices for indices in wanted)


@dataclass(frozen=True)
class StudentResult:
    policy_logprobs: Logprobs = field(default_factory=dict)
    entropy: dict[int, Tensor] = field(default_factory=dict)
    sampler_log_ratios: Logprobs = field(default_factory=dict)
    sharing_logprobs: Logprobs = field(default_factory=dict)
    top_k: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class StudentPass:
    """Every rank must enter it. Inside, each works at its own pace, as it does while sampling."""

    models: Models
    engine: Engine
    config: Config
    world: World
    meter: StepMeter

    @torch.no_grad()
    def run(self, groups: Sequence[Group], request: StudentRequest, is_interruptible: bool) -> StudentResult:
        guard = self.world.sampling if is_interruptible else self.world.sync_errors
        result = StudentResult()
        with self.meter.phase("student"), self.models.student_at_own_pace(self.engine, gathered=False), guard():
            for batch in filter(None, micro_batches_of(filter_targets(groups, request.includes), self.config)):
                self._read(self.hidden_states(batch), request, result)
        return result

    def hidden_states(self, batch: MicroBatch) -> dict[Target, Tensor]:
        """Return [all ids, hidden] for each target. The student must be running at its own pace."""
        hidden = self.models.student.network(packed=pack([(group.student, group.completions) for group in batch]))
        targets = targets_of(batch)
        return dict(zip(targets, hidden.split([len(target.trajectory.ids) for target in targets]), strict=True))

    def _read(self, hidden: Mapping[Target, Tensor], request: StudentRequest, result: StudentResult) -> None:
        """Add to `result` what is wanted of one micro-batch."""
        head = self.models.student.network.head
        width = self.models.width
        chunk_tokens = self.config.loss.chunk_size

        def among(indices: Collection[int]) -> list[Target]:
            return [target for target in hidden if target.sample.index in indices]

        def at_loss_ids(targets: Sequence[Target]) -> Tensor:
            return torch.cat([target.trajectory.without_images.at_loss_ids(hidden[target]) for target in targets])

        def logprobs_at_one(targets: Sequence[Target], head_width: int) -> Logprobs:
            ids = loss_ids(targets)
            logprobs = token_logprobs(at_loss_ids(targets), head, ids, torch.ones(len(ids)), head_width, chunk_tokens)
            return by_sample(targets, logprobs)

        if targets := among(request.policy_logprobs):
            states = at_loss_ids(targets)
            ids = loss_ids(targets)
            temperatures = sampling_temperatures(targets, self.config)
            if request.with_entropy:
                logprobs, entropy = logprobs_and_entropy(states, head, ids, temperatures, width, chunk_tokens)
                result.entropy.update(by_sample(targets, entropy))
            else:
                logprobs = token_logprobs(states, head, ids, temperatures, width, chunk_tokens)
            result.policy_logprobs.update(by_sample(targets, logprobs))
        if targets := among(request.sampler_log_ratios):
            # vLLM reports them over the whole head, and at a temperature of 1.
            student_logprobs = logprobs_at_one(targets, len(head.weight))
            for target in targets:
                index = target.sample.index
                sampler_logprobs = torch.tensor(target.trajectory.sampler_logprobs)
                log_ratios = student_logprobs[index][: len(sampler_logprobs)].double() - sampler_logprobs
                result.sampler_log_ratios[index] = log_ratios
        if targets := among(request.sharing_logprobs):
            result.sharing_logprobs.update(logprobs_at_one(targets, width))
        if targets := among(request.top_k):
            assert self.config.loss.top_k
            states = torch.cat([hidden[target] for target in targets])
            top_ids = likeliest_ids(states, head, self.config.loss.top_k, width, chunk_tokens)
            lengths = [len(target.trajectory.ids) for target in targets]
            result.top_k.update(zip((target.sample.index for target in targets), top_ids.split(lengths), strict=True))


def micro_batches_of(groups: Sequence[Group], config: Config) -> list[MicroBatch]:
    """Divide this rank's groups into as few micro-batches as hold them."""
    return plan_micro_batches(groups, config.train, micro_batches_needed(groups, config.train))


def sampling_temperatures(targets: Sequence[Target], config: Config) -> Tensor:
    """Return the temperature that each loss id was drawn at."""
    return torch.cat(
        [torch.full([len(target.sample.ids)], policy_temperature(target.sample, config)) for target in targets]
    )


def by_sample(targets: Sequence[Target], values: Tensor) -> Logprobs:
    """Split a value for each loss id among the targets. They are copied, since a view would pickle all of its base."""
    parts = values.split([len(target.sample.ids) for target in targets])
    return {target.sample.index: part.clone() for target, part in zip(targets, parts, strict=True)}
