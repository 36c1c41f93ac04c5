"""What one rank holds in each phase of a step: its models' states, and the passes that overlap there."""

from collections import Counter
from collections.abc import Iterator

import torch

from opsd.config import Config
from opsd.distributed import uses_deepspeed
from opsd.evaluation import EVALUATED_AT_ONCE
from opsd.planning.breakdown import FLOAT, Parts, added, largest
from opsd.planning.cluster import Cluster
from opsd.planning.pass_memory import Passes
from opsd.planning.states import HOST, student_state, teacher_weights
from opsd.planning.workload import Workload
from opsd.teacher import place_each


class Rank:
    def __init__(self, workload: Workload, config: Config, cluster: Cluster, local_rank: int) -> None:
        self._workload, self._student, self._config = workload, workload.student, config
        self.device = cluster.node.students[local_rank]
        self._places = place_each(config, workload.teachers, cluster.node, local_rank, cluster.ranks)
        self._local = {role: workload.teachers[role] for role in self._places}
        # The student's copies share its frozen tower.
        self._towers = [
            self._student.tower,
            *(each.tower for role, each in self._local.items() if role not in workload.copies),
        ]
        is_zero = uses_deepspeed(config.train, cluster.ranks, cluster.has_launcher_options)
        self._state = student_state(self._student, config, cluster.ranks, self.device, is_zero)
        self._passes = Passes(workload, config, cluster.ranks, self.device)
        self.teachers = teacher_weights(workload, config, self._places, self.device, cluster.ranks)

    def phases(self) -> Iterator[tuple[str, Parts]]:
        """On its own device, without the teachers' weights."""
        state, passes, (prompts, tokens, has_others) = self._state, self._passes, self._passes.fullest
        features = passes.prompts * sum(each.kept for each in self._towers)
        held = {"weights": state.weights, "optimizer": state.optimizer, "gradients": state.buffers}
        held["activations"], summed = features, {"gradients": state.summed * has_others}
        yield "sample", added(held, self._sampling())

        scoring = max((self._scoring(role) for role in self._beside), default=0)
        yield "teacher", added(held, summed, {"activations": passes.reused_prefill, "teachers": scoring})

        # Each teacher's last hidden states, and the copy that the loss reads.
        hidden = sum(2 * tokens * each.hidden * each.itemsize for each in self._local.values())
        passing = added(held, {"weights": self._kept_gathered(), "teachers": hidden})
        loss = {"activations": passes.training(prompts, tokens).kept, "loss": passes.loss(self._local.values())}
        yield "loss", added(passing, summed, loss)
        yield "backward", added(passing, largest(self._backward()))
        yield "optimizer", added(held, {"gradients": state.summed + state.in_update})
        if self._workload.held_out_rows:
            student = added(self._gathered(self._config.eval.gather_weights), self._evaluating(None))
            teachers = [self._evaluating(role) for role in self._beside if self._evaluates_teachers]
            yield "eval", added(held, largest([student, *teachers]))

    def work_elsewhere(self) -> Counter[torch.device]:
        """The passes of its teachers that compute on another GPU."""
        work: Counter[torch.device] = Counter()
        for role, place in self._places.items():
            if place.device != self.device and place.device.type == self.device.type:
                evaluating = sum(self._evaluating(role).values()) if self._evaluates_teachers else 0
                work[place.device] = max(work[place.device], int(self._scoring(role)), int(evaluating))
        return work

    def on_host(self, ranks: int) -> float:
        """For so many ranks like this one."""
        config, sides = self._config, (self._student, *self._workload.teachers.values())
        pixels = 2 * self._passes.prompts * sum(image.tiles.nbytes for side in sides for image in side.prompt.images)
        limit = config.train.vision_cache_mb * 2**20
        features = sum(min(limit, self._workload.rows * each.kept) for each in self._towers)
        prefixes = sum(config.all_teachers[role].prefix_cache_mb * 2**20 for role in self._places)
        # Loading holds a weight in two types. A save holds one's three states and a file; each rank takes another.
        loading = max(2 * each.itemsize * each.largest_weight for each in (self._student, *self._local.values()))
        saving = 4 * FLOAT * sum(self._student.trained_sizes[:ranks])
        own = self._state.on_host + self.teachers[HOST] + pixels + features + prefixes
        return ranks * own + max(ranks * loading, saving)

    @property
    def _beside(self) -> list[str]:
        """The teachers that compute on its device."""
        return [role for role, place in self._places.items() if place.device == self.device]

    @property
    def _evaluates_teachers(self) -> bool:
        return bool(self._workload.held_out_rows and self._config.eval.teachers)

    def _sampling(self) -> Parts:
        rollout, passes, student = self._config.rollout, self._passes, self._student
        if rollout.engine == "vllm":  # the student only checks the server's samples
            return added(self._gathered(at_once=False), {"activations": passes.inference(student)})
        decoding = passes.decoding(student, rollout, passes.prompts, len(student.prompt))
        return added(self._gathered(at_once=True), decoding, {"activations": passes.reused_prefill})

    def _scoring(self, role: str) -> float:
        return self._passes.inference(self._local[role]) + self._fetched(role)

    def _backward(self) -> Iterator[Parts]:
        """Activations are freed as gradients are made, so the peak is at one end."""
        state, student, (prompts, tokens, has_others) = self._state, self._student, self._passes.fullest
        cost, head = self._passes.training(prompts, tokens), student.itemsize * student.head * student.trains_head
        yield {"activations": cost.peak, "gradients": state.summed * has_others + head}
        yield {"activations": cost.working, "gradients": state.summed + state.in_backward + head * student.is_tied}
        if reused := self._passes.reused_prefill:  # a weight's gradient from the completions waits for the prompts'
            waiting = student.itemsize * student.trained.total + state.summed * (self._config.train.zero_stage == 2)
            yield {"activations": reused + cost.working, "gradients": waiting}

    def _evaluating(self, role: str | None) -> Parts:
        """None is the student."""
        config, workload = self._config, self._workload
        model, samples = (self._local[role], 1) if role else (self._student, max(1, config.eval.samples))
        prompts = min(EVALUATED_AT_ONCE, self._passes.share(workload.held_out_rows))
        settings = config.eval_rollout.model_copy(update={"samples_per_prompt": samples})
        decoding = self._passes.decoding(model, settings, prompts, workload.held_out_prompts[bool(role)])
        fetched = self._fetched(role) if role else 0
        return added(decoding, {"teachers": fetched, "activations": prompts * model.tower.kept})

    def _kept_gathered(self) -> float:
        """Sampling resets ZeRO-3's trace, so a step's first pass frees each weight as soon as it has read it."""
        config, student = self._config, self._student
        updates = config.train.mini_batches * config.train.ppo_epochs
        if self._passes.fullest.has_others or updates > 1 or config.rollout.engine == "vllm":
            return self._state.gathered
        return min(self._state.gathered, student.itemsize * (student.head + student.largest_unit))

    def _gathered(self, at_once: bool) -> Parts:
        """What ZeRO-3 adds for a pass outside the engine."""
        student = self._student
        other, large = student.trained.other + student.frozen.other, student.trained.large + student.frozen.large
        whole = student.itemsize * (other + (large if at_once else 2 * student.largest_unit))
        return {"weights": whole * (self._config.train.zero_stage == 3)}

    def _fetched(self, role: str) -> float:
        """A module's weights, and the buffer that they arrive in."""
        teacher, place = self._local[role], self._places[role]
        return 2 * teacher.itemsize * teacher.largest_unit * bool(place.is_sharded or place.homes)
