"""Signs that a run is going wrong, read from its step metrics. Each is said once, with what to try."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from opsd.config import OUTCOMES, Config, RolloutSettings

WINDOW = 5  # steps that a sign must last
ROUTE_WINDOW = 20

Step = Mapping[str, float]


class Health:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._first: list[Step] = []
        self._recent: list[Step] = []
        self._said: set[str] = set()

    def new_warnings(self, metrics: Step) -> list[str]:
        self._first = [*self._first, metrics][:WINDOW]
        self._recent = [*self._recent, metrics][-ROUTE_WINDOW:]
        return self.closing_warnings() if len(self._recent) >= WINDOW else []

    def closing_warnings(self) -> list[str]:
        """Return the signs that are still unsaid. A run shorter than the window is judged by the steps that it has."""
        signs = _signs(self._first, self._recent, self._config)
        fresh = [message for sign, message in signs.items() if sign not in self._said]
        self._said.update(signs)
        return fresh


def _mean(steps: Sequence[Step], name: str) -> float:
    """NaN, which no comparison passes, for a metric that the run does not have."""
    values = [step[name] for step in steps if name in step]
    return fmean(values) if values else float("nan")


def _turn_length(steps: Sequence[Step]) -> float:
    """Return the mean number of tokens in a turn. An agent that learns to need fewer turns has not shrunk."""
    length = _mean(steps, "completion/mean_length")
    turns = _mean(steps, "episode/mean_turns")
    return length if math.isnan(turns) else length / turns


def _signs(first: Sequence[Step], recent: Sequence[Step], config: Config) -> dict[str, str]:
    last = recent[-WINDOW:]
    rollout = config.rollout
    signs = _signs_of_episodes(last, rollout)
    before = _turn_length(first)
    now = _turn_length(last)
    if before >= 8 and now < before / 2:
        signs["shrinking"] = (
            f"{'Turns' if rollout.has_episodes else 'Completions'} have shrunk from {before:.0f} to {now:.0f} tokens. "
            "A teacher that knows the answer skips the reasoning: try a weaker hint, loss.clip, or a lower "
            "train.learning_rate."
        )
    share = _mean(last, "completion/cap_rate")
    has_known_cause = "dropped_observations" in signs or "cut_turns" in signs
    if share > 0.5 and rollout.min_new_tokens < rollout.max_new_tokens and not has_known_cause:
        cap = f"rollout.max_new_tokens ({rollout.max_new_tokens})"
        if rollout.max_turn_tokens:
            cap += f" or rollout.max_turn_tokens ({rollout.max_turn_tokens})"
        signs["cap"] = (
            f"{share:.0%} of completions are cut off at {cap}. "
            "Raise it, or ask for short replies with data.instruction."
        )
    if (share := _mean(last, "completion/repetition_rate")) > 0.25:
        signs["repetition"] = (
            f"{share:.0%} of completions repeat themselves. Lower train.learning_rate, or raise rollout.temperature."
        )
    if (share := _mean(last, "completion/identical_rate")) > 0.8:
        signs["identical"] = (
            f"In {share:.0%} of groups all samples are the same, so the extra ones teach nothing. "
            "Raise rollout.temperature, or lower rollout.samples_per_prompt."
        )
    before, now = _mean(first, "entropy/student"), _mean(last, "entropy/student")
    if now < before / 10:
        remedy = "Lower train.learning_rate" + (", or move loss.beta towards 0." if config.loss.beta else ".")
        signs["entropy"] = f"The student's entropy has collapsed from {before:.2g} to {now:.2g}. {remedy}"
    if (share := _mean(last, "completion/hint_rate")) > 0.1:
        signs["hint"] = (
            f"{share:.0%} of completions cite a hint that the student was not given. Tell the teacher not to "
            "mention it in teacher.prompt_template, give it evidence and not the answer, or set train.patience."
        )
    for outcome in OUTCOMES if len(recent) == ROUTE_WINDOW else ():
        possible = outcome != "wrong" or rollout.samples_per_prompt > 1
        if possible and config.loss.routing.of(outcome) and _mean(recent, f"route/{outcome}") == 0:
            signs[outcome] = (
                f"The route `{outcome}` has had no tokens for {ROUTE_WINDOW} steps. Look at rollouts.jsonl, check "
                "data.answer_match and reward.extract, or raise rollout.samples_per_prompt."
            )
    return signs


def _signs_of_episodes(steps: Sequence[Step], rollout: RolloutSettings) -> dict[str, str]:
    signs = {}
    if (share := _mean(steps, "episode/call_failure_rate")) > 0.9:
        signs["failed_calls"] = (
            f"{share:.0%} of the student's calls fail. The errors that it reads are in rollouts.jsonl and the report. "
            "Check the tools, their docstrings and rollout.tool_timeout."
        )
    if _mean(steps, "episode/tool_use_rate") == 0:
        signs["unused_tools"] = (
            "Tools are offered, and the student calls none. Look in rollouts.jsonl for calls in a form that is not its "
            "template's. If there are none, ask for calls with data.instruction, or train on demonstrations first."
        )
    if (share := _mean(steps, "episode/dropped_observation_rate")) > 0.5:
        signs["dropped_observations"] = (
            f"{share:.0%} of episodes end because an observation does not fit in rollout.max_new_tokens "
            f"({rollout.max_new_tokens}), which counts observations too. Raise it, or return shorter texts and "
            "smaller images."
        )
    turn_cap = rollout.max_turn_tokens
    share = _mean(steps, "episode/cut_turn_rate")
    if share > 0.5 and turn_cap and rollout.min_new_tokens < turn_cap < rollout.max_new_tokens:
        signs["cut_turns"] = (
            f"{share:.0%} of turns are cut off before the student ends them. Raise rollout.max_turn_tokens "
            f"({turn_cap}), or ask for short replies with data.instruction."
        )
    return signs
