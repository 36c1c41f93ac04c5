"""One optimizer step. Every rank makes the same collective calls, whatever its share of the work."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from opsd.assembly import Run
from opsd.batching.packing import filler_row, pack
from opsd.batching.plan import MicroBatch, balance, micro_batches_needed, plan_micro_batches
from opsd.data.order import image_budget_at
from opsd.data.rows import blame
from opsd.errors import UserError
from opsd.fitting import at_resolution
from opsd.models.encoding import encode_views
from opsd.reporting.step_report import Rollout, StepMeter, count_tokens, loss_metrics, rollout_metrics, worst_rank
from opsd.rollout.token_choice import sample_seed
from opsd.runtime.engine import learning_rate_at
from opsd.runtime.faults import explain_memory
from opsd.types import Example, Group, Prompt


def train_step(run: Run, step: int) -> tuple[dict[str, float], list[Rollout]]:
    """The step's metrics and samples, over all ranks."""
    config, world, models = run.config, run.world, run.models
    meter = StepMeter([world.device, models.teacher.network.device])

    rows = run.order.rows_of(step)
    slots, budget = _own_slots(run, rows), image_budget_at(step, config)
    with _phase("data", run, meter), world.disposable_work():
        examples = [at_resolution(run.data.train[row], budget, config) for row in rows]
        prompts = [_encode_both(run, examples[slot]) for slot in slots]

    with _phase("sample", run, meter), run.engine.whole_weights(), world.disposable_work():
        seeds = [_seeds(run, step, examples, slot) for slot in slots]
        samples = models.sampler.sample([student for student, _ in prompts], seeds, config.rollout)
    groups = [Group(examples[slot], *pair, own) for slot, pair, own in zip(slots, prompts, samples, strict=True)]

    rollouts = _gather_rollouts(run, slots, groups)
    tokens = count_tokens(rollouts)
    count = max(world.gather(micro_batches_needed(groups, config.train)))
    # A lone rank can drop a backward pass, and must: `accelerate launch` gives it five seconds to stop.
    with world.stop.interrupting() if world.size == 1 else nullcontext():
        shares = [
            _accumulate(run, batch, tokens, meter, last=number == count)
            for number, batch in enumerate(plan_micro_batches(groups, config.train, count), start=1)
        ]
    metrics = loss_metrics(world.gather(torch.stack(shares).sum(0).cpu()), run.data.train.names, rollouts)
    _require_finite(metrics["loss"], "loss", step, examples)

    learning_rate = learning_rate_at(step, run.order.steps, config.train)
    with _phase("optimizer", run, meter):
        grad_norm = run.engine.step(learning_rate)
    _require_finite(grad_norm, "gradient", step, examples)
    models.student.network.release_images()
    models.teacher.network.release_images()

    metrics |= {"grad_norm": grad_norm, "learning_rate": learning_rate, "micro_batches": count}
    metrics |= rollout_metrics(rollouts, models.sampler.vocabulary.stop_ids)
    metrics |= run.data.counts | ({"image_token_budget": budget} if budget else {})
    return metrics | worst_rank(world.gather(meter.read())), rollouts


@contextmanager
def _phase(name: str, run: Run, meter: StepMeter) -> Iterator[None]:
    with explain_memory(name, run.config), meter.phase(name):
        yield


def _own_slots(run: Run, rows: Sequence[int]) -> list[int]:
    """Which of the step's examples this rank takes. Each stays with the rank that opened its images."""
    completion_tokens = run.config.rollout.samples_per_prompt * run.config.rollout.max_new_tokens
    costs = [run.data.train.longer_prompt(row) + completion_tokens for row in rows]
    return balance(range(len(rows)), costs.__getitem__, run.world.size)[run.world.rank]


def _encode_both(run: Run, example: Example) -> tuple[Prompt, Prompt]:
    student, teacher = run.models.student.network.family, run.models.teacher.network.family
    with blame(example.origin):
        ours, theirs = encode_views([(student, example.student), (teacher, example.teacher)])
    return ours, theirs


def _seeds(run: Run, step: int, examples: Sequence[Example], slot: int) -> list[int]:
    identifier = examples[slot].id
    repeat = sum(earlier.id == identifier for earlier in examples[:slot])
    samples = range(run.config.rollout.samples_per_prompt)
    return [sample_seed(run.config.seed, step, identifier, repeat, sample) for sample in samples]


def _gather_rollouts(run: Run, slots: Sequence[int], groups: Sequence[Group]) -> list[Rollout]:
    own = [
        Rollout(slot, group.example.id, group.example.source, len(group.student), group.completions)
        for slot, group in zip(slots, groups, strict=True)
    ]
    return sorted((rollout for share in run.world.gather(own) for rollout in share), key=lambda each: each.slot)


def _accumulate(run: Run, batch: MicroBatch, step_tokens: int, meter: StepMeter, last: bool) -> torch.Tensor:
    """Adds the batch's share of the step's loss to the gradients. Returns its share of the metrics, by source."""
    teacher = run.models.teacher
    with _phase("teacher", run, meter):
        teacher_hidden = teacher.score(batch)
    with _phase("student", run, meter):
        row = pack([(group.student, group.completions) for group in batch]) if batch else filler_row()
        weights = torch.full((len(teacher_hidden),), 1 / step_tokens if batch else 0.0, device=run.world.device)
        inputs = {"row": row, "teacher_hidden": teacher_hidden, "teacher_head": teacher.head, "weights": weights}
        by_token = run.engine.accumulate(inputs, last) * weights
        names = run.data.train.names
        sources = [names.index(group.example.source) for group in batch for _ in range(group.completion_tokens)]
        return by_token @ torch.eye(len(names), dtype=by_token.dtype)[sources or [0]].to(by_token.device)


def _require_finite(value: float, name: str, step: int, examples: Sequence[Example]) -> None:
    if not math.isfinite(value):
        ids = ", ".join(str(example.id) for example in examples)
        raise UserError(
            f"The {name} of step {step} is not finite, so it was not applied and the run stops. "
            f"Check both models' weights, or lower train.learning_rate. The step's rows: {ids}."
        )
