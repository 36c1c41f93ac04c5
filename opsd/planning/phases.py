"""One rank's memory in each phase of a step: its models' states, plus the temporary tensors that coexist there."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from opsd.config import Config, RolloutSettings
from opsd.distributed import uses_deepspeed
from opsd.evaluation import EVAL_BATCH_SIZE
from opsd.planning.breakdown import FLOAT32_BYTES, Breakdown, add_breakdowns, largest_breakdown
from opsd.planning.cluster import Cluster
from opsd.planning.pass_memory import PassMemory, image_feature_bytes, useful_cache_tokens
from opsd.planning.profile import Profile
from opsd.planning.states import HOST, student_state, teacher_weight_bytes
from opsd.planning.workload import Workload
from opsd.teacher import choose_teacher_placements


class _RolloutSize(NamedTuple):
    """One call of a rollout engine on one rank, as far as its memory is concerned."""

    model: Profile
    settings: RolloutSettings
    prompts: int
    prompt_length: int


class RankMemory:
    """The estimate of one rank's memory, phase by phase.

    Attributes:
        device: The device of the rank's student.
        teacher_weights: The bytes of the rank's teachers, by device, or under `HOST` for host memory.
    """

    def __init__(self, workload: Workload, config: Config, cluster: Cluster, local_rank: int) -> None:
        self._workload = workload
        self._student = workload.student
        self._config = config
        self.device = cluster.node.students[local_rank]
        # A teacher on a server has no placement.
        self._placements = choose_teacher_placements(config, workload.teachers, cluster.node, local_rank, cluster.ranks)
        self._local_teachers = {role: workload.teachers[role] for role in self._placements}
        self._models_with_towers = [self._student]
        for role, teacher in self._local_teachers.items():
            if role not in workload.student_copies:  # those share the student's frozen vision tower
                self._models_with_towers.append(teacher)

        is_zero = uses_deepspeed(config.train, cluster.ranks, cluster.has_launcher_options)
        self._state = student_state(self._student, config, cluster.ranks, self.device, is_zero)
        self._passes = PassMemory(workload, config, cluster.ranks, self.device)
        self.teacher_weights = teacher_weight_bytes(workload, config, self._placements, self.device, cluster.ranks)

    def phases(self) -> Iterator[tuple[str, Breakdown]]:
        """Yield the name of each phase of a step, with its peak memory on the student's device.

        The teachers' weights are left out, since several ranks may put theirs on one device.
        """
        workload = self._workload
        if not workload.trains:
            weights = {"weights": self._student.weight_bytes}
            yield "eval", add_breakdowns(weights, self._merged_weights(per_rollout=False), self._evaluation_peak())
            return
        state = self._state
        passes = self._passes

        resident = self._resident_memory()
        yield "sample", add_breakdowns(resident, self._sampling_peak())

        earlier_gradients = {"gradients": self._earlier_gradient_bytes()}
        scoring_bytes = max((self._scoring_bytes(role) for role in self._teachers_on_device), default=0)
        scoring = {"activations": passes.reused_prefill_bytes, "teachers": scoring_bytes}
        yield "teacher", add_breakdowns(resident, earlier_gradients, scoring)

        # Each teacher's last hidden states stay through the student's passes, with the copy that the loss uses.
        step_teachers = [teacher for role, teacher in self._local_teachers.items() if role in workload.step_teachers]
        hidden_bytes_per_token = sum(2 * teacher.hidden_size * teacher.itemsize for teacher in step_teachers)
        hidden_bytes = passes.micro_batch.completion_tokens * hidden_bytes_per_token
        training = add_breakdowns(resident, {"weights": self._gathered_bytes_in_training(), "teachers": hidden_bytes})
        loss = {"activations": passes.training_cost.kept, "loss": passes.loss_bytes(step_teachers)}
        yield "loss", add_breakdowns(training, earlier_gradients, loss)
        yield "backward", add_breakdowns(training, largest_breakdown(self._backward_moments()))

        yield "optimizer", add_breakdowns(resident, {"gradients": state.summed + state.in_update})
        if workload.held_out_rows or workload.retained_rows:
            yield "eval", add_breakdowns(resident, self._evaluation_peak())

    def max_useful_cache(self) -> int:
        """Return the `rollout.max_cache_tokens` beyond which no training or evaluation rollout gets faster."""
        rollouts = []
        if self._workload.trains and self._config.rollout.engine == "native":
            rollouts.append(self._training_rollout())
        if self._workload.held_out_rows:
            rollouts.append(self._held_out_rollout(None))
        if self._evaluates_teachers:
            rollouts += [self._held_out_rollout(role) for role in self._local_teachers]
        if self._workload.reference_role:
            rollouts.append(self._retained_rollout(self._workload.reference_role))
        return max((useful_cache_tokens(*rollout) for rollout in rollouts), default=0)

    def activations_on_other_gpus(self) -> Counter[torch.device]:
        """Return, by device, the peak temporary bytes of this rank's teachers that compute on another GPU."""
        peaks: Counter[torch.device] = Counter()
        for role, placement in self._placements.items():
            device = placement.device
            if device == self.device or device.type != self.device.type:
                continue
            eval_bytes = sum(self._held_out_sampling(role).values()) if self._evaluates_teachers else 0
            peaks[device] = max(peaks[device], int(self._scoring_bytes(role)), int(eval_bytes))
        return peaks

    def host_bytes(self, ranks: int) -> float:
        """Return the peak host memory of a node that has `ranks` ranks like this one."""
        config = self._config
        pixel_bytes_per_row = 0
        for model in (self._student, *self._workload.teachers.values()):
            pixel_bytes_per_row += sum(image.tiles.nbytes for image in model.prompt.images)
        pixel_bytes = 2 * self._passes.prompts_per_step * pixel_bytes_per_row

        vision_cache_limit = config.train.vision_cache_mb * 2**20
        vision_cache_bytes = sum(
            min(vision_cache_limit, image_feature_bytes(model, config.rollout, self._workload.train_rows))
            for model in self._models_with_towers
        )
        prefix_cache_bytes = sum(config.all_teachers[role].prefix_cache_mb * 2**20 for role in self._placements)
        offloaded_bytes = self._state.on_host + self.teacher_weights[HOST]
        resident_bytes = offloaded_bytes + pixel_bytes + vision_cache_bytes + prefix_cache_bytes

        # Loading has one weight in two dtypes. In a save, each rank has one weight's three states and one file.
        local_models = (self._student, *self._local_teachers.values())
        loading_bytes = max(2 * model.itemsize * model.largest_weight for model in local_models)
        saving_bytes = 4 * FLOAT32_BYTES * sum(self._student.trained_sizes[:ranks])
        return ranks * resident_bytes + max(ranks * loading_bytes, saving_bytes)

    @property
    def _teachers_on_device(self) -> list[str]:
        """The roles of the teachers that compute on the student's device."""
        return [role for role, placement in self._placements.items() if placement.device == self.device]

    @property
    def _evaluates_teachers(self) -> bool:
        """Whether the teachers also answer the held-out rows."""
        return bool(self._workload.held_out_rows and self._config.eval.teachers)

    def _resident_memory(self) -> Breakdown:
        """Return the memory that stays on the student's device through all phases of a training step."""
        state = self._state
        engine = {"weights": state.weights, "optimizer": state.optimizer, "gradients": state.buffers}
        # Every rank has the objectives' modules in full, with two moments and a gradient for each weight.
        module_bytes = FLOAT32_BYTES * self._workload.objective_weights
        modules = {"weights": module_bytes, "optimizer": 2 * module_bytes, "gradients": module_bytes}
        feature_bytes = sum(
            image_feature_bytes(model, self._config.rollout, self._passes.prompts_per_step)
            for model in self._models_with_towers
        )
        return add_breakdowns(engine, modules, self._merged_weights(per_rollout=False), {"activations": feature_bytes})

    def _earlier_gradient_bytes(self) -> float:
        """Return the bytes of the gradients that an update's earlier micro-batches have accumulated, if it has any."""
        return self._state.summed if self._passes.micro_batch.accumulates else 0

    def _training_rollout(self) -> _RolloutSize:
        """Return the size of the student's rollout in a training step."""
        prompts = self._passes.prompts_per_step
        return _RolloutSize(self._student, self._config.rollout, prompts, len(self._student.prompt))

    def _held_out_rollout(self, role: str | None) -> _RolloutSize:
        """Return the size of a rollout on the held-out rows, by the teacher `role`, or by the student for None."""
        config = self._config
        student_length, teacher_length = self._workload.held_out_prompt_lengths
        prompts = min(EVAL_BATCH_SIZE, self._passes.prompts_on_busiest_rank(self._workload.held_out_rows))
        samples = 1 if role else max(1, config.eval.samples)
        settings = config.eval_rollout.model_copy(update={"samples_per_prompt": samples})
        if role:
            return _RolloutSize(self._local_teachers[role], settings, prompts, teacher_length)
        return _RolloutSize(self._student, settings, prompts, student_length)

    def _retained_rollout(self, role: str) -> _RolloutSize:
        """Return the size of one rollout in which the reference model `role` answers the prompts of `eval.retain`."""
        prompts = min(EVAL_BATCH_SIZE, self._passes.prompts_on_busiest_rank(self._workload.retained_rows))
        single_turn = {"samples_per_prompt": 1, "tools": (), "environment": None}
        settings = self._config.eval_rollout.model_copy(update=single_turn)
        return _RolloutSize(self._local_teachers[role], settings, prompts, self._workload.retained_prompt_length)

    def _sampling_peak(self) -> Breakdown:
        """Return the memory that the sampling phase of a training step adds to the resident memory."""
        passes = self._passes
        if self._config.rollout.engine == "vllm":  # the student only scores the server's samples
            scoring = {"activations": passes.inference_bytes(self._student)}
            return add_breakdowns(self._gathered_weights(all_at_once=False), scoring)
        sampling = passes.sampling_memory(*self._training_rollout())
        weights = add_breakdowns(self._gathered_weights(all_at_once=True), self._merged_weights(per_rollout=True))
        return add_breakdowns(weights, sampling, {"activations": passes.reused_prefill_bytes})

    def _scoring_bytes(self, role: str) -> float:
        """Return the peak temporary bytes with which a teacher scores the fullest micro-batch."""
        return self._passes.inference_bytes(self._local_teachers[role]) + self._streamed_weight_bytes(role)

    def _backward_moments(self) -> Iterator[Breakdown]:
        """Yield the activations and gradients at each moment that can be the peak of the student's backward pass.

        Activations are freed as gradients are created, so the peak is at the start or at the end.
        """
        state = self._state
        student = self._student
        cost = self._passes.training_cost
        head_gradient_bytes = student.itemsize * student.head if student.trains_head else 0
        yield {"activations": cost.peak, "gradients": self._earlier_gradient_bytes() + head_gradient_bytes}

        # The gradient of a tied head stays until the embedding's arrives, at the very end.
        tied_gradient_bytes = head_gradient_bytes if student.has_tied_head else 0
        yield {"activations": cost.working, "gradients": state.summed + state.in_backward + tied_gradient_bytes}

        prefill_bytes = self._passes.reused_prefill_bytes
        if prefill_bytes:
            # Each weight's gradient from the completions stays until the prompts' backward pass has added to it.
            gradient_bytes: float = student.itemsize * student.trained.total
            if self._config.train.zero_stage == 2:
                gradient_bytes += state.summed
            yield {"activations": prefill_bytes + cost.working, "gradients": gradient_bytes}

    def _evaluation_peak(self) -> Breakdown:
        """Return the most memory that an evaluation adds. Its models sample and score one after the other."""
        workload = self._workload
        moments: list[Breakdown] = []
        if workload.held_out_rows:
            gathered = self._gathered_weights(all_at_once=self._config.eval.gather_weights)
            weights = add_breakdowns(gathered, self._merged_weights(per_rollout=True))
            moments.append(add_breakdowns(weights, self._held_out_sampling(None)))
        for role in workload.scoring_teachers:
            prompts = self._held_out_rollout(None).prompts
            moments.append(self._divergence_peak(role, prompts, *workload.held_out_prompt_lengths))

        reference = workload.reference_role
        if reference:
            rollout = self._retained_rollout(reference)
            length = rollout.prompt_length
            moments.append(self._divergence_peak(reference, rollout.prompts, length, length))
            if reference in self._teachers_on_device:
                sampling = self._passes.sampling_memory(*rollout)
                moments.append(add_breakdowns(sampling, {"teachers": self._streamed_weight_bytes(reference)}))
        if self._evaluates_teachers:
            moments += [self._held_out_sampling(role) for role in self._teachers_on_device]
        return largest_breakdown(moments)

    def _divergence_peak(self, role: str, prompts: int, student_length: int, teacher_length: int) -> Breakdown:
        """Return the memory with which an evaluation has the student and then a teacher score the same replies.

        `student_length` and `teacher_length` are the lengths of their prompts.
        """
        student_bytes = self._passes.eval_scoring_bytes(self._student, prompts, student_length)
        moments: list[Breakdown] = [{"activations": student_bytes}]
        if role in self._teachers_on_device:
            teacher_bytes = self._passes.eval_scoring_bytes(self._local_teachers[role], prompts, teacher_length)
            moments.append({"teachers": teacher_bytes + self._streamed_weight_bytes(role)})
        return add_breakdowns(self._gathered_weights(all_at_once=False), largest_breakdown(moments))

    def _held_out_sampling(self, role: str | None) -> Breakdown:
        """Return the memory with which the teacher `role`, or the student if it is None, answers the held-out rows."""
        rollout = self._held_out_rollout(role)
        streamed_bytes = self._streamed_weight_bytes(role) if role else 0
        feature_bytes = image_feature_bytes(rollout.model, rollout.settings, rollout.prompts)
        sampling = self._passes.sampling_memory(*rollout)
        return add_breakdowns(sampling, {"teachers": streamed_bytes, "activations": feature_bytes})

    def _merged_weights(self, per_rollout: bool) -> Breakdown:
        """Return the memory of the weight copies that `rollout.merge_weights` makes, if they have the given lifetime.

        Under CUDA graphs the copies stay for the whole run, and count if `per_rollout` is false. Otherwise they exist
        only during a rollout, and count if it is true.
        """
        rollout = self._config.rollout
        is_gpu = self.device.type == "cuda"
        is_merging = not is_gpu if rollout.merge_weights == "auto" else rollout.merge_weights
        are_copies_per_rollout = not (rollout.cuda_graphs and is_gpu)
        if is_merging and are_copies_per_rollout == per_rollout:
            return {"weights": self._student.merged_weights_bytes}
        return {}

    def _gathered_bytes_in_training(self) -> float:
        """Return the bytes of the whole weights that ZeRO-3 keeps gathered in the student's forward and backward pass.

        Sampling resets ZeRO-3's trace of the modules, so a step's first micro-batch frees each weight right after its
        use. If that is the step's only one, fewer weights are gathered at once.
        """
        config = self._config
        student = self._student
        has_later_micro_batches = self._passes.micro_batch.accumulates or config.train.updates_per_step > 1
        if has_later_micro_batches or config.rollout.engine == "vllm":
            return self._state.gathered
        return min(self._state.gathered, student.itemsize * (student.head + student.largest_unit))

    def _gathered_weights(self, all_at_once: bool) -> Breakdown:
        """Return the memory of the student's weights that ZeRO-3 gathers to sample or score without training.

        The large weights are gathered either `all_at_once`, or one module at a time. Below stage 3 this is empty.
        """
        if self._config.train.zero_stage < 3 or not self._workload.trains:
            return {}
        student = self._student
        large_elements = student.trained.large + student.frozen.large if all_at_once else 2 * student.largest_unit
        return {"weights": student.itemsize * (student.trained.other + student.frozen.other + large_elements)}

    def _streamed_weight_bytes(self, role: str) -> float:
        """Return the bytes that a sharded or offloaded teacher fetches for its largest module, or 0 for any other.

        They count twice, for the weights and for the buffer that they arrive in.
        """
        placement = self._placements[role]
        if not (placement.is_sharded or placement.homes):
            return 0
        teacher = self._local_teachers[role]
        return 2 * teacher.itemsize * teacher.largest_unit
