"""Each device's peak in a run's worst step, in which every prompt and every completion is the longest."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from opsd.config import Config, RolloutSettings
from opsd.distributed import Topology, uses_deepspeed
from opsd.evaluation import EVALUATED_AT_ONCE
from opsd.planning.profile import Cost, Profile
from opsd.planning.states import FLOAT, HOST, student_state, teacher_weights
from opsd.planning.workload import Workload
from opsd.rollout import MOST_ROWS
from opsd.teacher import Placement, place_each

PARTS = ("weights", "gradients", "optimizer", "teachers", "activations", "cache", "loss", "reserve")
Parts = Mapping[str, float]

_RESERVE = 0.1  # of the tensors' bytes: for the allocator's gaps, CUDA's context and NCCL's buffers
_LOSS_COPIES = 10  # of a chunk's logits, in the unfused divergence
_SAMPLER_COPIES = 3  # of a decoding step's


@dataclass(frozen=True)
class Cluster:
    node: Topology
    ranks: int  # on all nodes
    memory: float  # bytes of one device
    has_launcher_options: bool = False


@dataclass(frozen=True)
class Peak:
    phase: str
    parts: Parts

    @property
    def total(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Plan:
    devices: Mapping[torch.device, Peak]  # of one node
    phases: Mapping[str, float]  # each one's bytes, on the device where it takes most
    host: float  # bytes of tensors on one node
    memory: float

    @property
    def peak(self) -> float:
        return max(each.total for each in self.devices.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.memory


def estimate(workload: Workload, config: Config, cluster: Cluster) -> Plan:
    """On CPU ranks, the one device stands for a single rank's share of the memory."""
    count = len(cluster.node.students)
    ranks = [_Rank(workload, config, cluster, number) for number in range(count if cluster.node.gpus else 1)]
    standing: Counter[torch.device | str] = sum((rank.teachers for rank in ranks), Counter())
    visiting: Counter[torch.device] = sum((rank.work_elsewhere() for rank in ranks), Counter())
    phases: dict[torch.device, dict[str, Parts]] = {
        device: {"teacher": {}} for device in standing if isinstance(device, torch.device)
    }
    phases |= {rank.device: dict(rank.phases()) for rank in ranks}
    peaks, worst = dict[torch.device, Peak](), dict[str, float]()
    for device, own in sorted(phases.items(), key=lambda item: item[0].index or 0):
        for phase, parts in own.items():
            whole = dict.fromkeys(PARTS, 0.0) | _added(
                parts, {"teachers": standing[device], "activations": visiting[device]}
            )
            peak = Peak(phase, whole | {"reserve": _RESERVE * sum(whole.values())})
            peaks[device] = max(peaks.get(device, peak), peak, key=lambda each: each.total)
            worst[phase] = max(worst.get(phase, 0), peak.total)
    return Plan(peaks, worst, ranks[0].on_host(count), cluster.memory)


def _added(*parts: Parts) -> dict[str, float]:
    return {name: sum(each.get(name, 0) for each in parts) for name in {name for each in parts for name in each}}


def _largest(moments: Iterable[Parts]) -> Parts:
    return max(moments, key=lambda parts: sum(parts.values()))


class _Rank:
    def __init__(self, workload: Workload, config: Config, cluster: Cluster, local_rank: int) -> None:
        self._workload, self._student, self._config, self._ranks = workload, workload.student, config, cluster.ranks
        self.device, self._slices = cluster.node.students[local_rank], config.train.sequence_parallel_size
        self._places = place_each(config, workload.teachers, cluster.node, local_rank, cluster.ranks)
        is_zero = uses_deepspeed(config.train, cluster.ranks, cluster.has_launcher_options)
        self._state = student_state(self._student, config, cluster.ranks, self.device, is_zero)
        self.teachers = teacher_weights(workload, config, self._places, self.device, cluster.ranks)
        self._prompts = math.ceil(config.train.prompts_per_step * self._slices / cluster.ranks)

    def phases(self) -> Iterator[tuple[str, Parts]]:
        state, student, (prompts, tokens, several) = self._state, self._student, self._micro_batch
        features = self._prompts * sum(each.tower.kept for each in self._with_towers)
        held = {"weights": state.weights, "optimizer": state.optimizer, "gradients": state.buffers}
        held["activations"], summed = features, {"gradients": state.summed * several}
        yield "sample", _added(held, self._sampling())
        yield "teacher", _added(held, summed, self._teaching())

        cost, head = self._training(prompts, tokens), student.itemsize * student.head * student.trains_head
        passing = _added(held, {"weights": state.gathered, "teachers": self._teachers_states(tokens)})
        yield "loss", _added(passing, summed, {"activations": cost.kept, "loss": self._loss(tokens)})
        moments = [
            _added(summed, {"activations": cost.kept + cost.working, "gradients": head}),
            {"activations": cost.working, "gradients": state.summed + state.in_backward + head * student.is_tied},
        ]
        if self._reused:  # each weight's gradient from the completions waits for that from the prompts
            waiting = student.itemsize * student.trained.total + state.summed * (self._config.train.zero_stage == 2)
            moments.append({"activations": self._reused + cost.working, "gradients": waiting})
        yield "backward", _added(passing, _largest(moments))
        yield "optimizer", _added(held, {"gradients": state.summed + state.in_update})
        if self._workload.held_out_rows:
            yield "eval", _added(held, _largest(self._evaluations()))

    def _training(self, prompts: float, tokens: float) -> Cost:
        cost = self._student.cost(bool(self._config.train.activation_checkpointing))
        return cost.of(prompts / self._slices, tokens / self._slices)

    @property
    def _with_towers(self) -> list[Profile]:
        """The student's copies share its frozen tower."""
        return [self._student, *(each for role, each in self._local.items() if role not in self._workload.copies)]

    def work_elsewhere(self) -> Counter[torch.device]:
        """The passes of this rank's teachers that compute on another GPU."""
        work: Counter[torch.device] = Counter()
        for role, place in self._places.items():
            if place.device != self.device and place.device.type == self.device.type:
                evaluating = sum(self._evaluating(role).values()) if self._evaluates_teachers else 0
                work[place.device] = max(work[place.device], int(self._pass_of(role)), int(evaluating))
        return work

    def on_host(self, ranks: int) -> float:
        """For so many ranks like this one."""
        config, sides = self._config, (self._student, *self._workload.teachers.values())
        pixels = 2 * self._prompts * sum(image.tiles.nbytes for side in sides for image in side.prompt.images)
        features = sum(
            min(config.train.vision_cache_mb * 2**20, self._workload.rows * each.tower.kept)
            for each in self._with_towers
        )
        prefixes = sum(config.all_teachers[role].prefix_cache_mb * 2**20 for role in self._places)
        # Loading holds a weight in two types. A save holds one's three states and a file; each rank takes another.
        loading = max(2 * each.itemsize * each.largest_weight for each in (self._student, *self._local.values()))
        saving = 4 * FLOAT * sum(self._student.trained_sizes[:ranks])
        own = self._state.on_host + self.teachers[HOST] + pixels + features + prefixes
        return ranks * own + max(ranks * loading, saving)

    @property
    def _local(self) -> dict[str, Profile]:
        return {role: self._workload.teachers[role] for role in self._places}

    @cached_property
    def _micro_batch(self) -> tuple[float, float, bool]:
        """The fullest one's prompts and completion tokens, and whether an update has others."""
        train, rollout, prompt = self._config.train, self._config.rollout, self._workload.longest_prompt
        samples, length = rollout.samples_per_prompt, rollout.max_new_tokens
        group, groups = prompt + samples * length, math.ceil(self._prompts / train.mini_batches)
        if self._student.family.why_plain:
            return 1, length, groups * samples > 1
        if count := train.gradient_accumulation_steps:
            own = math.ceil(groups / count)
            return own, own * math.ceil(samples / max(1, count // groups)) * length, count > 1
        tokens = max(prompt + length, min(train.token_budget, groups * group))  # shorter rows can fill the budget
        prompts = max(1, tokens / group)
        return prompts, tokens - prompts * prompt, tokens < groups * group

    @cached_property
    def _reused(self) -> float:
        """The activations of sampling's prefill, which wait for the first micro-batch."""
        train, rollout = self._config.train, self._config.rollout
        if not train.reuses_prefill or rollout.engine == "vllm" or self._student.family.why_plain:
            return 0
        group = self._workload.longest_prompt + rollout.samples_per_prompt * rollout.max_new_tokens
        count = train.gradient_accumulation_steps
        prompts = self._prompts * (count == 1) if count else min(self._prompts, train.token_budget // group)
        return self._training(prompts, 0).kept if prompts else 0

    def _sampling(self) -> Parts:
        rollout = self._config.rollout
        if rollout.engine == "vllm":  # the student only checks the server's samples
            return _added(self._student_weights(gathered=False), {"activations": self._inference(self._student)})
        decoding = self._decoding(self._student, rollout, self._prompts, len(self._student.prompt))
        return _added(self._student_weights(gathered=True), decoding, {"activations": self._reused})

    def _teaching(self) -> Parts:
        passes = [self._pass_of(role) for role, place in self._places.items() if place.device == self.device]
        return {"activations": self._reused, "teachers": max(passes, default=0)}

    def _pass_of(self, role: str) -> float:
        teacher = self._workload.teachers[role]
        return self._inference(teacher) + _fetched(teacher, self._places[role])

    def _inference(self, model: Profile) -> float:
        prompts, tokens, _ = self._micro_batch
        if model.family.why_plain:
            prompts, tokens = 1, self._config.rollout.max_new_tokens
        cost = model.cost().of(prompts / self._slices, tokens / self._slices)
        return max(cost.kept + cost.working, model.tower.working)

    def _teachers_states(self, tokens: float) -> float:
        """Each one's last hidden states, and the copy that the loss reads."""
        return sum(2 * tokens * each.hidden * each.itemsize for each in self._local.values())

    def _loss(self, tokens: float) -> float:
        student, sides = self._student, (self._student, *self._local.values())
        logits = FLOAT * min(self._config.loss.chunk_tokens, tokens) * student.head / student.hidden
        gradients = 2 * tokens * student.hidden * student.itemsize + FLOAT * student.head * student.trains_head
        rounded = student.itemsize * student.head * student.trains_head * (student.itemsize < FLOAT)
        if self.device.type == "cuda":
            return gradients + max(_LOSS_COPIES * logits, rounded)
        # A CPU takes the element-wise work in small pieces, and multiplies in float32.
        heads = sum(FLOAT * each.head for each in sides if each.itemsize < FLOAT)
        return gradients + heads + max(len(sides) * logits, rounded)

    @property
    def _evaluates_teachers(self) -> bool:
        return bool(self._workload.held_out_rows and self._config.eval.teachers)

    def _evaluations(self) -> Iterator[Parts]:
        decoding = self._evaluating(None)
        yield _added(self._student_weights(self._config.eval.gather_weights), decoding)
        for role, place in self._places.items() if self._evaluates_teachers else ():
            if place.device == self.device:
                yield self._evaluating(role)

    def _evaluating(self, role: str | None) -> Parts:
        config, workload = self._config, self._workload
        model, samples = (workload.teachers[role], 1) if role else (self._student, max(1, config.eval.samples))
        prompts = min(EVALUATED_AT_ONCE, math.ceil(workload.held_out_rows * self._slices / self._ranks))
        settings = config.eval_rollout.model_copy(update={"samples_per_prompt": samples})
        fetched = {"teachers": _fetched(model, self._places[role])} if role else {}
        decoding = self._decoding(model, settings, prompts, workload.held_out_prompts[bool(role)])
        return _added(decoding, fetched, {"activations": prompts * model.tower.kept})

    def _student_weights(self, gathered: bool) -> Parts:
        """What ZeRO-3 adds for a pass outside the engine."""
        student = self._student
        other, large = student.trained.other + student.frozen.other, student.trained.large + student.frozen.large
        whole = student.itemsize * (other + (large if gathered else 2 * student.largest_unit))
        return {"weights": whole * (self._config.train.zero_stage == 3)}

    def _decoding(self, model: Profile, settings: RolloutSettings, prompts: int, length: int) -> Parts:
        is_plain, new = bool(model.family.why_plain), settings.max_new_tokens
        rows = min(MOST_ROWS, settings.samples_per_prompt * (1 if is_plain else prompts))
        state = getattr(model.family, "recurrent_state_tokens", 0)
        wanted = rows * (length + new) if is_plain else prompts * length + rows * (new + state)
        tokens = max(length + new, min(wanted, settings.cache_tokens))
        size = model.itemsize if is_plain or self.device.type == "cuda" else FLOAT
        read = 1 if is_plain else max(1, min(prompts, self._config.train.token_budget // max(1, length)))
        cost = model.cost().of(read * length / len(model.prompt) / self._slices, 0)
        prefill = max(
            cost.kept + cost.working + read * length * model.cached_elements * model.itemsize * (not is_plain),
            model.tower.working,
        )
        logits = _SAMPLER_COPIES * FLOAT * rows * model.head / model.hidden
        return {"cache": size * tokens * model.cached_elements, "activations": max(prefill, logits)}


def _fetched(teacher: Profile, place: Placement) -> float:
    """A module's weights, and the buffer that they arrive in."""
    return 2 * teacher.itemsize * teacher.largest_unit * bool(place.is_sharded or place.homes)
