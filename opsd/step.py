"""One optimizer step. Every rank makes the same collective calls, whatever its share of the work."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from opsd.assembly import Run
from opsd.batching.plan import MicroBatch, balance, micro_batches_needed, plan_micro_batches
from opsd.data.order import image_budget_at
from opsd.data.rows import blame
from opsd.errors import UserError
from opsd.fitting import at_resolution
from opsd.models.encoding import encode_views, reference_ids
from opsd.objectives.routing import averaged, route
from opsd.objectives.targets import for_teacher, lay_out
from opsd.reporting.step_report import (
    Rollout,
    StepMeter,
    cites_hint,
    loss_metrics,
    rollout_metrics,
    token_sums,
    worst_rank,
)
from opsd.rollout.token_choice import sample_seed
from opsd.runtime.engine import learning_rate_at
from opsd.runtime.faults import explain_memory
from opsd.types import Example, Group


def train_step(run: Run, step: int) -> tuple[dict[str, float], list[Rollout]]:
    """The step's metrics and samples, over all ranks."""
    config, world, models = run.config, run.world, run.models
    meter = StepMeter(models.devices)

    rows = run.order.rows_of(step)
    slots, budget = _own_slots(run, rows), image_budget_at(step, config)
    with _phase("data", run, meter), world.disposable_work():
        examples = [at_resolution(run.data.train[row], budget, config) for row in rows]
        groups = [_encode(run, examples[slot]) for slot in slots]
    if config.loss.routing.needs_samples:
        with _phase("sample", run, meter), run.engine.whole_weights(), world.disposable_work():
            groups = _sample(run, groups, [_seeds(run, step, examples, slot) for slot in slots])
    with _phase("reward", run, meter), world.disposable_work():
        routed = [_route(run, step, slot, group) for slot, group in zip(slots, groups, strict=True)]

    shares = world.gather([rollout for _, rollout in routed])
    rollouts = sorted((rollout for share in shares for rollout in share), key=lambda each: each.slot)
    tokens = sum((rollout.routed_tokens for rollout in rollouts), Counter[str]())
    metrics = _backward(run, step, [averaged(group, tokens) for group, _ in routed if group.completions], meter)
    _require_finite(metrics["loss"], "loss", step, examples)

    learning_rate = learning_rate_at(step, run.order.steps, config.train)
    with _phase("optimizer", run, meter):
        grad_norm = run.engine.step(learning_rate)
        _require_finite(grad_norm, "gradient", step, examples)
        if models.teacher and models.teacher.moving:
            with run.engine.whole_weights():
                models.teacher.follow()
    models.release_images()

    metrics |= {"grad_norm": grad_norm, "learning_rate": learning_rate} | run.data.counts
    stop_ids = models.sampler.vocabulary.stop_ids
    metrics |= rollout_metrics(rollouts, run.data.train.names, stop_ids, config.rollout.max_new_tokens)
    metrics |= {"image_token_budget": budget} if budget else {}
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


def _encode(run: Run, example: Example) -> Group:
    """Without a teacher, the student's prompt stands in for its."""
    views = [(run.base.family, example.student)]
    if run.models.teacher:
        views.append((run.models.teacher.network.family, example.teacher))
    with blame(example.origin):
        prompts = encode_views(views)
    return Group(example, prompts[0], prompts[-1], ())


def _seeds(run: Run, step: int, examples: Sequence[Example], slot: int) -> list[int]:
    identifier = examples[slot].id
    repeat = sum(earlier.id == identifier for earlier in examples[:slot])
    samples = range(run.config.rollout.samples_per_prompt)
    return [sample_seed(run.config.seed, step, identifier, repeat, sample) for sample in samples]


def _sample(run: Run, groups: Sequence[Group], seeds: Sequence[Sequence[int]]) -> list[Group]:
    samples = run.models.sampler.sample([group.student for group in groups], seeds, run.config.rollout)
    return [replace(group, completions=own) for group, own in zip(groups, samples, strict=True)]


def _route(run: Run, step: int, slot: int, group: Group) -> tuple[Group, Rollout]:
    """What of the group is trained, and what the other ranks are told of it."""
    routing, example, samples = run.config.loss.routing, group.example, group.completions
    grades = run.grader.grade(example, samples, step, routing.depends_on_outcome, routing.needs_rewards)
    reference = reference_ids(run.base.family, example) if "sft" in routing.objectives else ()
    routed = route(group, grades, reference, routing)
    texts = [run.base.tokenizer.decode(ids, skip_special_tokens=True) for ids in samples]
    prompt = "\n".join(message.text for message in example.student.messages)
    cited = [cites_hint(text, prompt) for text in texts]
    return routed.group, Rollout(
        slot,
        example.id,
        example.source,
        len(group.student),
        samples,
        texts,
        cited,
        grades,
        routed.outcomes,
        routed.tokens,
    )


def _backward(run: Run, step: int, groups: Sequence[Group], meter: StepMeter) -> dict[str, float]:
    """Adds up the step's gradient, and returns the loss's metrics."""
    world, settings = run.world, run.config.train
    count = max(1, *world.gather(micro_batches_needed(groups, settings)))
    # A lone rank can drop a backward pass, and must: `accelerate launch` gives it five seconds to stop.
    with world.stop.interrupting() if world.size == 1 else nullcontext():
        shares = [
            _accumulate(run, step, batch, meter, last=number == count)
            for number, batch in enumerate(plan_micro_batches(groups, settings, count), start=1)
        ]
    sums = torch.stack(world.gather(torch.stack(shares).sum(0).cpu())).sum(0)
    return loss_metrics(sums, run.data.train.names, run.config.loss.routing) | {"micro_batches": count}


def _accumulate(run: Run, step: int, batch: MicroBatch, meter: StepMeter, last: bool) -> torch.Tensor:
    teacher, scored = run.models.teacher, for_teacher(batch)
    with _phase("teacher", run, meter):
        teacher_hidden = teacher.score(scored) if teacher and scored else None
    with _phase("student", run, meter):
        row, targets, sources = lay_out(batch, step, run.config)
        head = teacher.head if teacher else None
        inputs = {"row": row, "targets": targets, "teacher_hidden": teacher_hidden, "teacher_head": head}
        return token_sums(run.engine.accumulate(inputs, last), targets, sources, run.data.train.names)


def _require_finite(value: float, name: str, step: int, examples: Sequence[Example]) -> None:
    if not math.isfinite(value):
        ids = ", ".join(str(example.id) for example in examples)
        raise UserError(
            f"The {name} of step {step} is not finite, so it was not applied and the run stops. "
            f"Check both models' weights, or lower train.learning_rate. The step's rows: {ids}."
        )
