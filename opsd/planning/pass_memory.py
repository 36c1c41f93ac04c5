"""The temporary memory of one rank's forward and backward passes, loss and sampling, for the worst rows of a run.

A group is one row's prompt with all of its samples. On the packed path a micro-batch has several groups, each with its
prompt once. On the plain path it is a single sample.
"""

import math
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import torch

from opsd.config import Config, RolloutSettings
from opsd.models import CHEAP_COPY_ROWS, HEAD_ALIGNMENT
from opsd.objectives import block_tokens, piece_tokens
from opsd.planning.breakdown import FLOAT32_BYTES, Breakdown
from opsd.planning.profile import Cost, Profile
from opsd.planning.workload import Workload, max_prompts_per_row
from opsd.rollout import MAX_DECODE_BATCH_SIZE, PAGE_SIZE

# The loss splits a chunk of tokens into blocks, and a block into pieces. These count copies that exist at once.
_FUSED_COPIES = 2  # of a block's logits, in the compiled divergence
_UNFUSED_COPIES = 10  # of a piece's logits, in any other
_MAPPING_COPIES = 8  # of a piece's logits, while a teacher's are mapped to the student's ids
_SAMPLER_COPIES = 3  # of a decode step's logits
_STATE_COPIES = 2  # of a sample's recurrent states in a forward pass: the first and the last
# Of a prompt's recurrent states in a prefill: after its images or its prefix, before its last token, and after it.
_PREFILL_STATE_COPIES = 3


class MicroBatchBounds(NamedTuple):
    """Upper bounds on the contents of a micro-batch. Short rows can reach them too, since more of them fit.

    Attributes:
        groups: The number of prompts.
        tokens: All tokens as the budget counts them, with each group's longest prompt of any model.
        student_tokens: All tokens, with the student's prompts.
        completion_tokens: The tokens of the completions.
        accumulates: Whether an update can have several micro-batches, so that gradients are kept between them.
    """

    groups: float
    tokens: float
    student_tokens: float
    completion_tokens: float
    accumulates: bool


class PassMemory:
    """Estimates of the bytes that each kind of computation temporarily takes on the busiest rank.

    Attributes:
        prompts_per_step: The number of prompts that the busiest rank gets in a step.
        tokens_per_update: The most tokens that it trains on in one optimizer update.
    """

    def __init__(self, workload: Workload, config: Config, ranks: int, device: torch.device) -> None:
        self._workload = workload
        self._student = workload.student
        self._config = config
        self._ranks = ranks
        self._device = device
        self._sequence_ranks = config.train.sequence_parallel_size
        self.prompts_per_step = self.prompts_on_busiest_rank(config.train.prompts_per_step)
        self._groups_per_update = math.ceil(self.prompts_per_step / config.train.mini_batches)
        self.tokens_per_update = self._groups_per_update * workload.longest_group

    def prompts_on_busiest_rank(self, total_prompts: int) -> int:
        """Return the most prompts that any rank gets when `total_prompts` are divided among the data-parallel ranks."""
        return math.ceil(total_prompts * self._sequence_ranks / self._ranks)

    @cached_property
    def micro_batch(self) -> MicroBatchBounds:
        """The bounds on the fullest micro-batch that the settings allow."""
        samples_per_prompt = self._config.rollout.samples_per_prompt
        max_new_tokens = self._config.rollout.max_new_tokens
        groups = self._groups_per_update
        if not self._student.family.capabilities.packs_samples:  # a micro-batch is then a single sample
            return self._bounds_with_longest_prompts(1, max_new_tokens, accumulates=groups * samples_per_prompt > 1)

        num_micro_batches = self._config.train.gradient_accumulation_steps
        if not num_micro_batches:
            return self._bounds_under_token_budget()
        groups_per_batch = math.ceil(groups / num_micro_batches)
        batches_per_group = max(1, num_micro_batches // groups)
        samples_per_batch = groups_per_batch * math.ceil(samples_per_prompt / batches_per_group)
        prompts_per_batch = min(samples_per_batch, groups_per_batch * self._workload.prompts_per_group)
        return self._bounds_with_longest_prompts(
            prompts_per_batch, samples_per_batch * max_new_tokens, accumulates=num_micro_batches > 1
        )

    def _bounds_with_longest_prompts(self, prompts: int, completion_tokens: int, accumulates: bool) -> MicroBatchBounds:
        """Return the bounds on a micro-batch with a known number of prompts, each as long as the longest."""
        tokens = prompts * self._workload.longest_prompt + completion_tokens
        student_tokens = prompts * len(self._student.prompt) + completion_tokens
        return MicroBatchBounds(prompts, tokens, student_tokens, completion_tokens, accumulates)

    def _bounds_under_token_budget(self) -> MicroBatchBounds:
        """Return the bounds on a micro-batch that is filled up to `train.max_tokens_per_micro_batch`.

        The shortest prompts give the most groups, and leave the most room for completion tokens.
        """
        workload = self._workload
        groups = self._groups_per_update
        shortest_prompt = workload.lengths.shortest
        # A sample that exceeds the budget still runs, alone.
        longest_sample = workload.longest_prompt + self._config.rollout.max_new_tokens
        tokens = max(longest_sample, min(self._config.train.token_budget, self.tokens_per_update))
        prompts_in_budget = max(1, tokens / max(1, shortest_prompt))
        max_prompts = min(groups * workload.prompts_per_group, prompts_in_budget)
        if workload.has_demonstrations:  # a long one can fill a micro-batch, and spill over into another
            return MicroBatchBounds(max_prompts, tokens, tokens, tokens - shortest_prompt, accumulates=True)

        num_short_groups = max(1, tokens / (shortest_prompt + workload.group_tokens))
        completion_tokens = min(groups * workload.group_tokens, tokens - num_short_groups * shortest_prompt)
        student_tokens_per_group = workload.prompts_per_group * len(self._student.prompt) + workload.group_tokens
        student_tokens = min(workload.lengths.max_student_fraction * tokens, groups * student_tokens_per_group)
        # What an environment's `reset` adds to the prompts can also spill over into another micro-batch.
        accumulates = tokens < self.tokens_per_update or bool(self._config.rollout.environment)
        return MicroBatchBounds(max_prompts, tokens, student_tokens, completion_tokens, accumulates)

    @cached_property
    def training_cost(self) -> Cost:
        """The cost of the student's forward and backward pass over the fullest micro-batch.

        It is the worse of two extremes: as many completion tokens as possible, or as many prompts as possible.
        """
        bounds = self.micro_batch
        prompt_length = len(self._student.prompt)
        min_prompts = max(0, bounds.student_tokens - bounds.completion_tokens) / prompt_length
        costs = [self._training_cost_of(min_prompts, bounds.completion_tokens)]
        if self._student.family.capabilities.packs_samples:
            # A prompt's token costs more than a completion's if a vision tower trains.
            max_prompts = min(bounds.groups, bounds.student_tokens / prompt_length)
            prompt_tokens = max_prompts * prompt_length
            cost = self._training_cost_of(max_prompts, bounds.student_tokens - prompt_tokens)
            costs.append(self._add_per_sample_memory(cost, prompt_tokens))
        return max(costs, key=lambda cost: cost.peak)

    def _training_cost_of(self, prompts: float, completion_tokens: float) -> Cost:
        """Return one rank's cost of training on this many longest prompts and completion tokens."""
        linear_cost = self._student.cost(bool(self._config.train.activation_checkpointing))
        return linear_cost.of(prompts / self._sequence_ranks, completion_tokens / self._sequence_ranks)

    def _add_per_sample_memory(self, cost: Cost, prompt_tokens: float) -> Cost:
        """Add to a micro-batch's cost what each sample takes however short it is, which the traced cost misses.

        That is a copy of its prompt's keys and values in attention, and its recurrent states.
        """
        student = self._student
        bounds = self.micro_batch
        samples_per_prompt = self._config.rollout.samples_per_prompt
        # Attention copies one layer at a time, and only up to the number of tokens for which that is cheap.
        copied_tokens = min(bounds.groups * CHEAP_COPY_ROWS, (samples_per_prompt - 1) * prompt_tokens)
        working = cost.working + copied_tokens * student.bytes_per_copied_token / self._sequence_ranks

        max_samples = min(bounds.groups, self._groups_per_update) * samples_per_prompt
        state_bytes = _STATE_COPIES * max_samples * student.recurrent_state_bytes
        if self._config.train.activation_checkpointing:  # only one layer's states then exist at a time
            return Cost(cost.kept, working + state_bytes / student.num_layers, cost.flops)
        return Cost(cost.kept + state_bytes, working, cost.flops)

    @cached_property
    def reused_prefill_bytes(self) -> float:
        """The bytes of the activations that sampling's prefill keeps for the first micro-batch, which may be 0."""
        train = self._config.train
        lengths = self._workload.lengths
        if not self._workload.reuses_prefill(self._config):
            return 0

        prompts: float
        if train.gradient_accumulation_steps:
            if train.gradient_accumulation_steps > 1:
                return 0
            prompts = self.prompts_per_step
            num_groups = self.prompts_per_step
        else:
            shortest_group = lengths.shortest + self._workload.completion_tokens
            num_groups = min(self.prompts_per_step, train.token_budget // shortest_group)
            if not num_groups:  # no group is sure to fit in one micro-batch
                return 0
            prompts_in_budget = lengths.max_prefill_fraction * train.token_budget / len(self._student.prompt)
            prompts = min(self.prompts_per_step, prompts_in_budget)
        return self._training_cost_of(prompts, 0).kept + _prefill_state_bytes(self._student, num_groups)

    def inference_bytes(self, model: Profile) -> float:
        """Return the peak bytes of a model's forward pass without gradients over the fullest micro-batch."""
        bounds = self.micro_batch
        prompts: float = 1
        completion_tokens: float = self._config.rollout.max_new_tokens
        if model.family.capabilities.packs_samples:
            completion_tokens = bounds.completion_tokens
            prompts = min(bounds.groups, (bounds.tokens - completion_tokens) / len(model.prompt))
        cost = model.cost().of(prompts / self._sequence_ranks, completion_tokens / self._sequence_ranks)
        return max(cost.peak, _frozen_tower_peak(model, self._config.rollout))

    def eval_scoring_bytes(self, model: Profile, prompts: int, prompt_length: int) -> float:
        """Return the peak bytes with which a model scores one reply to each of `prompts` prompts, in an evaluation."""
        reply_length = self._config.eval_rollout.max_new_tokens
        batch_size = 1.0
        if model.family.capabilities.packs_samples:
            samples_in_budget = self._config.train.token_budget / (prompt_length + reply_length)
            batch_size = max(1, min(prompts, samples_in_budget))
        traced_prompts = batch_size * prompt_length / len(model.prompt)  # in units of the prompt that was profiled
        reply_tokens = batch_size * reply_length
        cost = model.cost().of(traced_prompts / self._sequence_ranks, reply_tokens / self._sequence_ranks)
        return max(cost.peak, _frozen_tower_peak(model, self._config.eval_rollout))

    def loss_bytes(self, teachers: Collection[Profile]) -> float:
        """Return the peak bytes of the chunked loss: its logits, and the gradients of the hidden states and LM head."""
        student = self._student
        models = (student, *teachers)
        tokens = self.micro_batch.completion_tokens
        chunk = min(self._config.loss.chunk_size, math.ceil(tokens))
        block = block_tokens(chunk, student.vocabulary, self._device)

        # These last for the whole loss: the hidden states with their gradient, and the head's float32 gradient.
        persistent_bytes = 2 * tokens * student.hidden_size * student.itemsize
        if student.trains_head:
            persistent_bytes += FLOAT32_BYTES * student.head

        bytes_per_id = FLOAT32_BYTES * block * len(models)  # of the logits, for each id of the vocabulary
        if self._device.type == "cuda":
            # Whether the divergence will be fused is known only once it has run, so the larger case counts.
            piece = min(block, piece_tokens(student.vocabulary, self._device))
            divergence_rows = max(_FUSED_COPIES * block, _UNFUSED_COPIES * piece)
            bytes_per_id += student.itemsize * chunk + FLOAT32_BYTES * divergence_rows
            # A head whose vocabulary is not aligned gets a padded copy.
            unaligned_models = [model for model in models if model.vocabulary % HEAD_ALIGNMENT]
            persistent_bytes += sum(model.itemsize * model.head for model in unaligned_models)
        else:
            # A CPU's pieces are negligible, but it multiplies by float32 copies of half-precision heads.
            persistent_bytes += sum(FLOAT32_BYTES * model.head for model in models if model.itemsize < FLOAT32_BYTES)
        persistent_bytes += self._id_mapping_bytes(teachers, block)

        # After the logits are freed, the head's gradient is rounded to the head's dtype.
        rounded_gradient_bytes = 0
        if student.trains_head and student.itemsize < FLOAT32_BYTES:
            rounded_gradient_bytes = student.itemsize * student.head
        return persistent_bytes + max(bytes_per_id * student.vocabulary, rounded_gradient_bytes)

    def _id_mapping_bytes(self, teachers: Collection[Profile], block: int) -> float:
        """Return the bytes needed to map `block` tokens' logits to the student's ids, for teachers with other ids."""
        total = 0
        for role in self._workload.teachers_with_other_ids:
            teacher = self._workload.teachers[role]
            if teacher not in teachers:
                continue
            total += FLOAT32_BYTES * block_tokens(block, teacher.vocabulary, self._device) * teacher.vocabulary
            if self._device.type == "cuda":
                width = max(teacher.vocabulary, self._student.vocabulary)
                piece = min(block, piece_tokens(width, self._device))
                total += FLOAT32_BYTES * _MAPPING_COPIES * piece * width
        return total

    def sampling_memory(self, model: Profile, settings: RolloutSettings, prompts: int, prompt_length: int) -> Breakdown:
        """Return the bytes of the KV cache and of the peak activations with which a model samples from `prompts` rows.

        The activations are those of the largest of three moments: a prefill, the vision tower, and a decode step.
        """
        is_packed = model.family.capabilities.packs_samples
        # The native engine's cache is float32 on a CPU.
        cache_itemsize = FLOAT32_BYTES if is_packed and self._device.type != "cuda" else model.itemsize
        tokens_for_all = _cache_tokens_for_all(model, settings, prompts, prompt_length)
        tokens_for_one = prompt_length + settings.max_new_tokens
        cache_tokens = max(tokens_for_one, min(tokens_for_all, settings.cache_tokens))
        cache_bytes = cache_itemsize * cache_tokens * model.kv_elements_per_token

        prefill_bytes = self._prefill_bytes(model, settings, prompts, prompt_length)
        decode_bytes = _SAMPLER_COPIES * FLOAT32_BYTES * _decode_batch_size(model, settings, prompts) * model.vocabulary
        decode_bytes += _repetition_penalty_bytes(model, settings, prompts, prompt_length)
        activation_bytes = max(prefill_bytes, _frozen_tower_peak(model, settings), decode_bytes)
        return {"cache": cache_bytes, "activations": activation_bytes}

    def _prefill_bytes(self, model: Profile, settings: RolloutSettings, prompts: int, prompt_length: int) -> float:
        """Return the peak bytes of the largest prefill in a rollout of `prompts` rows, apart from the KV cache."""
        prefill_tokens = prompt_length
        output_bytes = 0  # the keys, values and recurrent states that the native engine has yet to copy to its caches
        if model.family.capabilities.packs_samples:
            budget = self._config.train.token_budget
            distinct_prompts = prompts * max_prompts_per_row(settings)
            all_tokens = distinct_prompts * prompt_length
            longest_sequence = prompt_length
            if settings.has_episodes:
                # The prefill of observations takes no more than a prefill of their whole episodes would.
                all_tokens += prompts * settings.samples_per_prompt * settings.max_new_tokens
                longest_sequence += settings.max_new_tokens
            prefill_tokens = max(longest_sequence, min(all_tokens, budget))

            prompts_per_prefill = min(distinct_prompts, math.ceil(budget / self._workload.lengths.shortest_student))
            output_bytes = prefill_tokens * model.kv_elements_per_token * model.itemsize
            output_bytes += _prefill_state_bytes(model, prompts_per_prefill)

        # Episodes are not split over a sequence group: one of its ranks plays them.
        sequence_ranks = 1 if settings.has_episodes else self._sequence_ranks
        return model.cost().of(prefill_tokens / len(model.prompt) / sequence_ranks, 0).peak + output_bytes


def useful_cache_tokens(model: Profile, settings: RolloutSettings, prompts: int, prompt_length: int) -> int:
    """Return the `rollout.max_cache_tokens` at which no sample of `prompts` rows has to wait for cache space."""
    # The engine gives recurrent states at most half of the cache.
    tokens_for_states = 2 * _decode_batch_size(model, settings, prompts) * _recurrent_state_tokens(model, settings)
    return max(_cache_tokens_for_all(model, settings, prompts, prompt_length), tokens_for_states)


def image_feature_bytes(model: Profile, settings: RolloutSettings, prompts: int) -> float:
    """Return the bytes of a frozen vision tower's outputs for `prompts` rows and their episodes' observations."""
    episode_tokens = prompts * settings.samples_per_prompt * settings.max_new_tokens
    return prompts * model.tower_cost.kept + episode_tokens * model.tower_cost_per_episode_token.kept


def _frozen_tower_peak(model: Profile, settings: RolloutSettings) -> float:
    """Return the peak working bytes of a frozen vision tower.

    It encodes one image at a time: either a prompt's, or an observed one, which may fill a whole episode.
    """
    observed_image_bytes = settings.max_new_tokens * model.tower_cost_per_episode_token.working
    return max(model.tower_cost.working, observed_image_bytes)


def _recurrent_state_tokens(model: Profile, settings: RolloutSettings) -> int:
    """Return the size of one sample's recurrent states in KV cache tokens. A paused episode has a second copy."""
    copies = 2 if settings.has_episodes else 1
    return model.recurrent_state_tokens * copies


def _prefill_state_bytes(model: Profile, prompts: int) -> int:
    """Return the bytes of the recurrent states that a prefill keeps, which do not depend on the prompts' lengths."""
    return _PREFILL_STATE_COPIES * prompts * model.recurrent_state_bytes


def _cache_tokens_for_all(model: Profile, settings: RolloutSettings, prompts: int, prompt_length: int) -> int:
    """Return the KV cache tokens that a rollout of `prompts` rows can occupy at once, with the longest samples."""
    all_samples = prompts * settings.samples_per_prompt
    running_samples = _decode_batch_size(model, settings, prompts)
    if not model.family.capabilities.packs_samples:
        # Each sample has a copy of its prompt, and episodes keep their caches while they wait for their tools.
        cached_samples = all_samples if settings.has_episodes else running_samples
        return cached_samples * (prompt_length + settings.max_new_tokens)

    # A paused episode keeps its pages outside the batch. With recurrent states, it counts towards the batch size.
    has_pages_outside_batch = settings.has_episodes and not model.recurrent_state_tokens
    cached_samples = all_samples if has_pages_outside_batch else running_samples
    tokens_per_sample = _round_up_to_pages(settings.max_new_tokens) + _recurrent_state_tokens(model, settings)
    prompt_tokens = prompts * max_prompts_per_row(settings) * _round_up_to_pages(prompt_length)
    return prompt_tokens + cached_samples * tokens_per_sample


def _decode_batch_size(model: Profile, settings: RolloutSettings, prompts: int) -> int:
    """Return how many samples are decoded together. The plain engine decodes the samples of one prompt at a time."""
    prompts_at_once = prompts if model.family.capabilities.packs_samples else 1
    return min(MAX_DECODE_BATCH_SIZE, prompts_at_once * settings.samples_per_prompt)


def _repetition_penalty_bytes(model: Profile, settings: RolloutSettings, prompts: int, prompt_length: int) -> int:
    """Return the bytes of the repetition penalty's table of seen ids for one decode batch, or 0 if it is off."""
    if settings.repetition_penalty == 1:
        return 0
    ids_per_sample = prompt_length + settings.max_new_tokens
    return torch.int64.itemsize * _decode_batch_size(model, settings, prompts) * ids_per_sample


def _round_up_to_pages(tokens: int) -> int:
    """Round a number of tokens up to a whole number of KV cache pages, and return it in tokens."""
    return PAGE_SIZE * math.ceil(tokens / PAGE_SIZE)
