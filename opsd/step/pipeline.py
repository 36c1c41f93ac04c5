"""One training step, from drawing prompts to updating the student's weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from opsd.config import Config
from opsd.distributed import Engine, World
from opsd.episodes import Environments
from opsd.method import Method
from opsd.preprocessing import Dataset
from opsd.reporting import TokenDetails
from opsd.rewards import Grader
from opsd.step.episode_metrics import episode_metrics
from opsd.step.forward_passes import refresh_student_top_k, run_forward_passes
from opsd.step.grading import Grading
from opsd.step.loaded_models import Models
from opsd.step.loss_metrics import UpdateResult, loss_metrics
from opsd.step.meter import StepMeter
from opsd.step.objective_weights import ObjectiveTrainer
from opsd.step.optimization import Updater, plan_update, update_teachers
from opsd.step.prefill_reuse import PrefillReuse
from opsd.step.prompt_loader import PromptBatch, PromptLoader
from opsd.step.rollout_metrics import rollout_metrics
from opsd.step.sampler_gap import check_sampler_gap
from opsd.step.samples import StepSamples
from opsd.step.sampling import Sampling
from opsd.step.student_pass import PassResources
from opsd.step.teacher_prompts import GroupBuilder
from opsd.step.weight_sync import WeightSync
from opsd.step.weighting import build_mini_batches, call_weight_plugins
from opsd.types import Example, Rollout


@dataclass(frozen=True)
class Pipeline:
    """Everything that lasts from one step to the next. `train_step` hands each stage only the parts that it needs.

    Attributes:
        config: The run's settings.
        world: This process's rank, and its communication with the other ranks.
        data: The checked training and held-out examples.
        loader: Draws and encodes each step's prompts.
        models: The student, its rollout engine and the teachers.
        engine: The DDP or ZeRO engine that runs the student's backward passes and optimizer steps.
        objective_weights: The parameters and optimizer of any objectives that are `nn.Module`s.
        method: The objectives, token weights and teacher contexts that the run trains with.
        grader: Checks answers and computes rewards.
        environments: The tools and environments, or None in a run without episodes.
        weight_sync: Sends the student's weights to vLLM servers, or None if the run samples in its own processes.
    """

    config: Config
    world: World
    data: Dataset
    loader: PromptLoader
    models: Models
    engine: Engine
    objective_weights: ObjectiveTrainer
    method: Method
    grader: Grader
    environments: Environments | None
    weight_sync: WeightSync | None


@dataclass(frozen=True)
class StepOutput:
    """A step's results for the logs and the report. They are the same on every rank."""

    metrics: dict[str, float]
    examples: list[Example]
    rollouts: list[Rollout]  # one for each example
    details: TokenDetails | None  # per-token probabilities, only on the steps that the report shows in detail


def train_step(pipeline: Pipeline, step: int) -> StepOutput:
    """Run one step of on-policy training: sample from the student, then update it on its own samples.

    Every rank must call this. All ranks make the same collective calls, however the work is divided among them. No
    weight changes before the updates at the end, so a step that fails earlier leaves the models as they were.

    Args:
        pipeline: The run's models, data and settings.
        step: The number of the step, counting from 1.
    """
    config = pipeline.config
    world = pipeline.world
    models = pipeline.models
    engine = pipeline.engine
    method = pipeline.method
    student = models.student.network
    meter = StepMeter(config, world, models.backbones)
    prefill_reuse = PrefillReuse(student, config, world, pipeline.data.teacher_is_student)

    # Draw the step's examples, and sample a group of completions for each.
    with meter.phase("data"), world.interruptible():
        batch = pipeline.loader.load(step)
    with meter.phase("sample"):
        sampling = Sampling(models, engine, pipeline.weight_sync, pipeline.environments, config, world)
        sampled = sampling.sample(batch, prefill_reuse)

    # Grade the samples and choose their objectives. From here on, every rank knows all of the step's samples.
    with meter.phase("reward"):
        grading = Grading(pipeline.grader, student.family, method, config, world)
        rollouts = grading.grade(batch, sampled)
    samples = StepSamples.from_rollouts(batch.examples, rollouts, student.family.tokenizer, tuple(config.teachers))

    # Pair each sample with the prompt under which each teacher scores it.
    with meter.phase("data"):
        group_builder = GroupBuilder(models, method, config, world)
        prompted = group_builder.build(batch, sampled.opened, rollouts, samples)

    # Compute, without gradient, any logprobs that must be known before training starts.
    terms = samples.routed_terms(method.terms)
    resources = PassResources(models, engine, config, world, meter)
    measurements = run_forward_passes(
        resources, batch, prompted.groups, samples, terms, method.logprobs, method.needs_entropy
    )
    sampler_gap = check_sampler_gap(measurements.sampler_log_ratios, config.rollout, step)
    samples = samples.with_logprobs(measurements.plugin_logprobs).with_entropy(measurements.entropy)

    # Give each token its weight in the loss, and divide the groups among the step's mini-batches.
    with meter.phase("reward"):
        plugin_weights = call_weight_plugins(terms, samples, method, world, step)
    mini_batches = build_mini_batches(
        batch, prompted.groups, samples, terms, plugin_weights, sampler_gap.importance, measurements, prompted.spans
    )

    # Make one update for each mini-batch in each epoch. The teachers score the samples inside the updates.
    source_names = pipeline.data.train.names
    updater = Updater(models, engine, pipeline.objective_weights, method, source_names, config, world, meter)
    updates: list[UpdateResult] = []
    for update_index, groups in enumerate(mini_batches * config.train.ppo_epochs):
        if update_index > 0:
            groups = refresh_student_top_k(resources, groups)
        micro_batches = plan_update(groups, prefill_reuse, student.capabilities, config.train, world)
        updates.append(updater.update(batch, micro_batches, prefill_reuse, update_index))
    update_teachers(models.emas, step, meter)
    models.release_images()

    metrics = _training_metrics(pipeline, batch, rollouts, updates)
    metrics |= prompted.metrics
    metrics |= sampler_gap.metrics
    metrics |= meter.max_over_ranks()
    details = TokenDetails.merged([update.details for update in updates])
    return StepOutput(metrics, prompted.examples, prompted.rollouts, details)


def _training_metrics(
    pipeline: Pipeline, batch: PromptBatch, rollouts: Sequence[Rollout], updates: Sequence[UpdateResult]
) -> dict[str, float]:
    """Collect a step's metrics of the loss, the data, the samples and the episodes."""
    config = pipeline.config
    method = pipeline.method
    source_names = pipeline.data.train.names

    # The loss's metrics compare the student with each row's primary teacher. A served one cannot provide them all.
    unavailable_metrics: list[str] = []
    for role, teacher in pipeline.models.served.items():
        if role in method.views.choices:
            unavailable_metrics += teacher.unavailable_metrics

    routing = config.routing_at(batch.step)
    metrics = loss_metrics(updates, source_names, method.terms, routing, tuple(unavailable_metrics))
    metrics |= pipeline.data.counts
    metrics |= rollout_metrics(rollouts, source_names, config, batch.step)
    metrics |= episode_metrics(batch.examples, rollouts)
    return metrics
