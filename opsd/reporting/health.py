"""Warnings that a run is going wrong, drawn from its step metrics. Each is given once, with what to try."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from opsd.config import OUTCOMES, Config, RolloutSettings

WINDOW = 5  # a warning is based on the mean over this many steps
ROUTE_WINDOW = 20  # a route is reported as unused after this many steps without tokens

StepMetrics = Mapping[str, float]


class HealthMonitor:
    """A monitor that compares a run's recent steps with its first ones, and gives each kind of warning once."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._first_steps: list[StepMetrics] = []
        self._recent_steps: list[StepMetrics] = []
        self._reported_kinds: set[str] = set()

    def new_warnings(self, metrics: StepMetrics) -> list[str]:
        """Record a step's metrics, and return the warnings that apply for the first time.

        There are none until `WINDOW` steps have been recorded.
        """
        self._first_steps = [*self._first_steps, metrics][:WINDOW]
        self._recent_steps = [*self._recent_steps, metrics][-ROUTE_WINDOW:]
        return self.closing_warnings() if len(self._recent_steps) >= WINDOW else []

    def closing_warnings(self) -> list[str]:
        """Return the warnings that apply and have not been given yet, however few steps have been recorded.

        Call it at the end of a run, so that one shorter than `WINDOW` is judged too.
        """
        warnings = _diagnose(self._first_steps, self._recent_steps, self._config)
        new_messages = [message for kind, message in warnings.items() if kind not in self._reported_kinds]
        self._reported_kinds.update(warnings)
        return new_messages


def _mean(steps: Sequence[StepMetrics], name: str) -> float:
    """Return a metric's mean over the steps that have it, or NaN, which fails every threshold, if none does."""
    values = [step[name] for step in steps if name in step]
    return fmean(values) if values else float("nan")


def _turn_length(steps: Sequence[StepMetrics]) -> float:
    """Return the mean number of tokens in a turn, or in a completion if the run has no episodes.

    The length is taken per turn so that an agent which learns to need fewer turns does not seem to shrink.
    """
    length = _mean(steps, "completion/mean_length")
    turns = _mean(steps, "episode/mean_turns")
    return length if math.isnan(turns) else length / turns


def _diagnose(
    first_steps: Sequence[StepMetrics], recent_steps: Sequence[StepMetrics], config: Config
) -> dict[str, str]:
    """Return a warning, keyed by its kind, for each problem that a run's recent steps show.

    Shrinking and collapse are judged against `first_steps`, the first few of the run.
    """
    last_steps = recent_steps[-WINDOW:]
    rollout = config.rollout
    warnings = _diagnose_episodes(last_steps, rollout)

    initial_length = _turn_length(first_steps)
    current_length = _turn_length(last_steps)
    if initial_length >= 8 and current_length < initial_length / 2:
        subject = "Turns" if rollout.has_episodes else "Completions"
        warnings["shrinking"] = (
            f"{subject} have shrunk from {initial_length:.0f} to {current_length:.0f} tokens. "
            "A teacher that knows the answer skips the reasoning: try a weaker hint, loss.clip, or a lower "
            "train.learning_rate."
        )

    cap_rate = _mean(last_steps, "completion/cap_rate")
    has_known_cause = "dropped_observations" in warnings or "cut_turns" in warnings
    if cap_rate > 0.5 and rollout.min_new_tokens < rollout.max_new_tokens and not has_known_cause:
        cap = f"rollout.max_new_tokens ({rollout.max_new_tokens})"
        if rollout.max_turn_tokens:
            cap += f" or rollout.max_turn_tokens ({rollout.max_turn_tokens})"
        warnings["cap"] = (
            f"{cap_rate:.0%} of completions are cut off at {cap}. "
            "Raise it, or ask for short replies with data.instruction."
        )

    repetition_rate = _mean(last_steps, "completion/repetition_rate")
    if repetition_rate > 0.25:
        warnings["repetition"] = (
            f"{repetition_rate:.0%} of completions repeat themselves. "
            "Lower train.learning_rate, or raise rollout.temperature."
        )

    identical_rate = _mean(last_steps, "completion/identical_rate")
    if identical_rate > 0.8:
        warnings["identical"] = (
            f"In {identical_rate:.0%} of groups all samples are the same, so the extra ones teach nothing. "
            "Raise rollout.temperature, or lower rollout.samples_per_prompt."
        )

    initial_entropy = _mean(first_steps, "entropy/student")
    current_entropy = _mean(last_steps, "entropy/student")
    if current_entropy < initial_entropy / 10:
        remedy = "Lower train.learning_rate" + (", or move loss.beta towards 0." if config.loss.beta else ".")
        warnings["entropy"] = (
            f"The student's entropy has collapsed from {initial_entropy:.2g} to {current_entropy:.2g}. {remedy}"
        )

    hint_rate = _mean(last_steps, "completion/hint_rate")
    if hint_rate > 0.1:
        warnings["hint"] = (
            f"{hint_rate:.0%} of completions cite a hint that the student was not given. Tell the teacher not to "
            "mention it in teacher.prompt_template, give it evidence and not the answer, or set train.patience."
        )

    if len(recent_steps) == ROUTE_WINDOW:
        warnings |= _diagnose_routes(recent_steps, config)
    return warnings


def _diagnose_routes(steps: Sequence[StepMetrics], config: Config) -> dict[str, str]:
    """Return a warning for each outcome that `loss.routing` trains on, but that had no tokens in these steps."""
    warnings: dict[str, str] = {}
    for outcome in OUTCOMES:
        can_occur = outcome != "wrong" or config.rollout.samples_per_prompt > 1
        if can_occur and config.loss.routing.weights_for(outcome) and _mean(steps, f"route/{outcome}") == 0:
            warnings[outcome] = (
                f"The route `{outcome}` has had no tokens for {ROUTE_WINDOW} steps. Look at rollouts.jsonl, check "
                "data.answer_match and reward.extract, or raise rollout.samples_per_prompt."
            )
    return warnings


def _diagnose_episodes(steps: Sequence[StepMetrics], rollout: RolloutSettings) -> dict[str, str]:
    """Return a warning for each problem with tool calls or token limits that these steps' episodes show, by kind."""
    warnings = {}
    failure_rate = _mean(steps, "episode/call_failure_rate")
    if failure_rate > 0.9:
        warnings["failed_calls"] = (
            f"{failure_rate:.0%} of the student's calls fail. The errors that it reads are in rollouts.jsonl and the "
            "report. Check the tools, their docstrings and rollout.tool_timeout."
        )

    if _mean(steps, "episode/tool_use_rate") == 0:
        warnings["unused_tools"] = (
            "Tools are offered, and the student calls none. Look in rollouts.jsonl for calls in a form that is not its "
            "template's. If there are none, ask for calls with data.instruction, or train on demonstrations first."
        )

    dropped_rate = _mean(steps, "episode/dropped_observation_rate")
    if dropped_rate > 0.5:
        warnings["dropped_observations"] = (
            f"{dropped_rate:.0%} of episodes end because an observation does not fit in rollout.max_new_tokens "
            f"({rollout.max_new_tokens}), which counts observations too. Raise it, or return shorter texts and "
            "smaller images."
        )

    turn_cap = rollout.max_turn_tokens
    cut_rate = _mean(steps, "episode/cut_turn_rate")
    if cut_rate > 0.5 and turn_cap and rollout.min_new_tokens < turn_cap < rollout.max_new_tokens:
        warnings["cut_turns"] = (
            f"{cut_rate:.0%} of turns are cut off before the student ends them. Raise rollout.max_turn_tokens "
            f"({turn_cap}), or ask for short replies with data.instruction."
        )
    return warnings
