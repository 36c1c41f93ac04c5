"""What each rank measured in a step, and the metrics that they make together."""

import re
import resource
import sys
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch.nn.functional import one_hot

from opsd.config.routes import OUTCOMES, Routing
from opsd.objectives.chunked_loss import ROWS
from opsd.objectives.divergence import METRICS
from opsd.objectives.grading import Grades
from opsd.objectives.targets import Place
from opsd.reporting.panels import PHASES, POSITIONS
from opsd.types import Completion, Weights

_SPAN_ENDS = [int(span.rpartition("-")[2]) for span in POSITIONS[:-1]]

# The last three count the tokens that the teacher scored, that were sampled, and that went through the student.
_SUMS = (*ROWS, "scored", "sampled", "trained")
_HINT = re.compile(r"\b(hint|(?:reference|provided|given) (?:answer|solution|table)|ground truth)", re.IGNORECASE)


class StepMeter:
    """Times a step's phases, and reads its peak memory."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        """The student's comes first. Phases wait for it alone, so that a teacher elsewhere can work ahead."""
        self._timed = devices[0]
        self._gpus = {device for device in devices if device.type == "cuda"}
        self._start = time.perf_counter()
        self._seconds = dict.fromkeys(PHASES, 0.0)
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._timed in self._gpus:
            torch.cuda.synchronize(self._timed)
        self._seconds[name] += time.perf_counter() - start

    def read(self) -> dict[str, float]:
        times = {f"time/{name}": seconds for name, seconds in self._seconds.items()}
        return {"time/step": time.perf_counter() - self._start, **times, "memory/peak_gb": self._peak_bytes() / 1e9}

    def _peak_bytes(self) -> int:
        if self._gpus:
            return max(map(torch.cuda.max_memory_allocated, self._gpus))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class Rollout:
    """A group without its pixels, small enough to send to every rank."""

    slot: int  # its place among the step's examples
    id: str | int
    source: str
    prompt_tokens: int
    teacher_tokens: int
    completions: tuple[Completion, ...]  # the samples; none where only references are trained
    reference: Completion  # empty unless it is trained
    texts: list[str]
    cites_hint: list[bool]
    grades: Grades
    outcomes: list[str]
    routed_tokens: Counter[str]  # by objective

    def verdict(self, sample: int) -> dict[str, Any]:
        """As far as the run's routing needed it."""
        known: dict[str, Sequence[Any]] = {
            "correct": self.grades.correct,
            "reward": self.grades.totals,
            "route": self.outcomes,
        }
        return {name: values[sample] for name, values in known.items() if values}

    def records(self, step: int, with_source: bool) -> list[dict[str, Any]]:
        """Its lines of rollouts.jsonl."""
        source = {"source": self.source} if with_source else {}
        return [
            {"step": step, "id": self.id, "completion_ids": ids, "text": text, **source, **self.verdict(sample)}
            for sample, (ids, text) in enumerate(zip(self.completions, self.texts, strict=True))
        ]


def cites_hint(text: str, prompt: str) -> bool:
    return any(found.casefold() not in prompt.casefold() for found in _HINT.findall(text))


def token_sums(by_token: torch.Tensor, places: Sequence[Place], sources: Sequence[str]) -> torch.Tensor:
    """A micro-batch's `_SUMS` for each source and then each of `POSITIONS`, from the loss's [rows, tokens]."""
    if not places:
        return by_token.new_zeros(len(_SUMS), len(sources) + len(POSITIONS))
    counts = torch.tensor([(place.weights.needs_teacher, not place.weights.sft, True) for place in places]).T
    source = one_hot(torch.tensor([sources.index(place.example.source) for place in places]), len(sources))
    spans = torch.tensor([bisect_left(_SPAN_ENDS, place.position + 1) for place in places])
    member = torch.cat([source, one_hot(spans, len(POSITIONS))], dim=1)
    return torch.cat([by_token[: len(ROWS)], counts.to(by_token)]) @ member.to(by_token)


def loss_metrics(all_sums: torch.Tensor, sources: Sequence[str], routing: Routing) -> dict[str, float]:
    """`all_sums` is of `token_sums`, over the whole step."""
    sums, by_position = all_sums.split([len(sources), len(POSITIONS)], dim=1)
    whole = dict(zip(_SUMS, sums.sum(1).tolist(), strict=True))
    metrics = {"loss": sum(whole[objective] for objective in Weights._fields), **_means(whole)}
    if len(routing.objectives) > 1:
        metrics |= {
            f"loss/{objective}": whole[objective] for objective in Weights._fields if objective in routing.objectives
        }
    for source, column in zip(sources, sums.T.tolist(), strict=True):
        own = dict(zip(_SUMS, column, strict=True))
        if len(sources) > 1 and own["trained"]:
            loss = sum(own[objective] for objective in Weights._fields) * whole["trained"] / own["trained"]
            metrics |= {f"source/{source}/{name}": value for name, value in {"loss": loss, **_means(own)}.items()}
    for span, column in zip(POSITIONS, by_position.T.tolist(), strict=True):
        means = _means(dict(zip(_SUMS, column, strict=True)))
        metrics |= {f"position/{span}/{name}": value for name, value in means.items() if name.startswith("kl/")}
    return metrics


def _means(sums: Mapping[str, float]) -> dict[str, float]:
    counts = {name: sums["sampled" if name == "entropy/student" else "scored"] for name in METRICS[1:]}
    return {name: sums[name] / count for name, count in counts.items() if count}


def rollout_metrics(
    rollouts: Sequence[Rollout], sources: Sequence[str], stop_ids: Sequence[int], cap: int
) -> dict[str, float]:
    metrics = {"prompt/mean_length": fmean(rollout.prompt_tokens for rollout in rollouts)}
    for source in sources if len(sources) > 1 else ():
        metrics[f"source/{source}/prompts"] = sum(rollout.source == source for rollout in rollouts)
    completions = [completion for rollout in rollouts for completion in rollout.completions]
    if not completions:
        return metrics
    lengths = [len(completion) for completion in completions]
    metrics |= {
        "completion/mean_length": fmean(lengths),
        "completion/max_length": max(lengths),
        "completion/tokens": sum(lengths),
        "completion/eos_rate": fmean(completion[-1] in stop_ids for completion in completions),
        "completion/cap_rate": fmean(len(each) == cap and each[-1] not in stop_ids for each in completions),
        "completion/repetition_rate": fmean(map(_is_repetitive, completions)),
        "completion/hint_rate": fmean(each for rollout in rollouts for each in rollout.cites_hint),
    }
    if len(completions) > len(rollouts):
        metrics["completion/identical_rate"] = fmean(len(set(rollout.completions)) == 1 for rollout in rollouts)
    return metrics | _outcome_metrics(rollouts, lengths)


def _outcome_metrics(rollouts: Sequence[Rollout], lengths: Sequence[int]) -> dict[str, float]:
    grades = [rollout.grades for rollout in rollouts]
    series: dict[str, list[Any]] = {
        "reward/accuracy": [each for group in grades for each in group.correct],
        "reward/total": [each for group in grades for each in group.totals],
    }
    for name in grades[0].rewards:
        series[f"reward/{name}"] = [each for group in grades for each in group.rewards[name] if each is not None]
    metrics = {name: fmean(values) for name, values in series.items() if values}
    outcomes = [outcome for rollout in rollouts for outcome in rollout.outcomes]
    for route in OUTCOMES if outcomes else ():
        tokens = sum(length for length, outcome in zip(lengths, outcomes, strict=True) if outcome == route)
        metrics[f"route/{route}"] = tokens / sum(lengths)
    return metrics


def _is_repetitive(completion: Completion) -> bool:
    """Most of its runs of four tokens have come before."""
    runs = [completion[start : start + 4] for start in range(len(completion) - 3)]
    return len(runs) >= 12 and len(set(runs)) < len(runs) / 2


def worst_rank(readings: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: max(reading[name] for reading in readings) for name in readings[0]}
