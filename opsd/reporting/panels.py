"""The list of a run's plots, section by section, which both the W&B dashboard and the HTML report draw."""

from collections.abc import Iterable
from typing import NamedTuple

from opsd.config import OBJECTIVES, OUTCOMES

# The parts of a step that are timed, as the metrics `time/<phase>`.
STEP_PHASES = ("data", "sample", "reward", "teacher", "student", "optimizer")
POSITION_SPANS = ("1", "2-4", "5-16", "17-64", "65-256", "257-end")  # spans of a completion's tokens
SAMPLES_TABLE = "samples"
# The prefixes of metrics whose names depend on settings or plug-ins, and so cannot be listed in `PANEL_SECTIONS`.
_FURTHER_PREFIXES = (
    "alignment/",
    "custom/",
    "context/",
    "span/",
    "episode/too_long/",
    "loss/",
    "ratio/",
    "vllm/",
    "eval/mean@",
    "eval/pass@",
)


class Panel(NamedTuple):
    """One plot, with a line for each of its metrics."""

    title: str
    lines: dict[str, str]  # the label of each metric, by its name
    is_share: bool = False  # whether the values run from 0 to 1, and are shown as percentages


def _lines_by_name(prefix: str, names: tuple[str, ...]) -> dict[str, str]:
    """Return a panel's lines for the metrics `<prefix>/<name>`, each labelled with its name."""
    return {f"{prefix}/{name}": name.replace("_", " ") for name in names}


def _lines_by_position(metric: str) -> dict[str, str]:
    """Return a panel's lines for a metric that is logged for each span of token positions."""
    lines = {}
    for span in POSITION_SPANS:
        noun = "tokens" if "-" in span else "token"
        lines[f"position/{span}/{metric}"] = f"{noun} {span}"
    return lines


PANEL_SECTIONS: dict[str, list[Panel]] = {
    "Teacher and student": [
        Panel("KL divergence", {"kl/forward": "teacher‖student", "kl/reverse": "student‖teacher"}),
        Panel("Log-ratio of the samples", {"alignment/log_ratio": "student less teacher"}),
        Panel("Entropy", _lines_by_name("entropy", ("student", "teacher"))),
        Panel("Same likeliest token", {"agreement/top1": "agreement"}, is_share=True),
        Panel("Forward KL by position", _lines_by_position("kl/forward")),
        Panel("Reverse KL by position", _lines_by_position("kl/reverse")),
        Panel("Loss", {"loss": "loss"}),
        Panel("Gradient norm", {"grad_norm": "before clipping"}),
        Panel("Learning rate", {"learning_rate": "rate"}),
    ],
    "Evaluation": [
        Panel("Held-out accuracy", {"eval/accuracy": "student", "eval/teacher_accuracy": "teacher"}, is_share=True),
        Panel("Held-out divergence", {"eval/divergence": "from the teacher"}),
        Panel("Drift", {"eval/drift": "from the initial student"}),
        Panel("Held-out reward", {"eval/environment_reward": "from the environment"}),
    ],
    "Samples": [
        Panel("Completion length", _lines_by_name("completion", ("mean_length", "max_length"))),
        Panel("How completions end", {"completion/eos_rate": "EOS", "completion/cap_rate": "cut off"}, is_share=True),
        Panel(
            "Signs of trouble",
            {
                "completion/repetition_rate": "repetitive",
                "completion/hint_rate": "cites a hint",
                "completion/identical_rate": "identical group",
            },
            is_share=True,
        ),
    ],
    "Episodes": [
        Panel("Turns", {"episode/mean_turns": "mean", "episode/max_turns": "most", "eval/mean_turns": "held-out mean"}),
        Panel(
            "How episodes end",
            {
                "episode/end/stop_id": "EOS",
                "episode/end/stop_string": "stop string",
                "episode/end/environment": "by the environment",
                "episode/end/turns": "out of turns",
                "episode/end/length": "out of tokens",
            },
            is_share=True,
        ),
        Panel("Calls of an episode", {"episode/calls": "all", "episode/failed_calls": "failed"}),
        Panel(
            "Use of tools",
            {"episode/tool_use_rate": "episodes with a call", "episode/call_failure_rate": "calls that fail"},
            is_share=True,
        ),
        Panel("Observation tokens of an episode", {"episode/observation_tokens": "mean"}),
        Panel(
            "Lost to a cap",
            {"episode/cut_turn_rate": "turns cut off", "episode/dropped_observation_rate": "last observation dropped"},
            is_share=True,
        ),
    ],
    "Routing and rewards": [
        Panel("Share of tokens by route", _lines_by_name("route", OUTCOMES), is_share=True),
        Panel("Loss by objective", _lines_by_name("loss", OBJECTIVES)),
        Panel("Reward", {"reward/total": "mean", "reward/environment": "from the environment"}),
        Panel("Right samples", {"reward/accuracy": "share"}, is_share=True),
    ],
    "Speed and memory": [
        Panel("Seconds a step", {"time/step": "step"}),
        Panel("Seconds by phase", _lines_by_name("time", STEP_PHASES)),
        Panel("Peak memory (GB)", {"memory/peak_gb": "peak"}),
    ],
}


def further_panels(metrics: Iterable[str]) -> list[Panel]:
    """Return a panel for each logged metric that settings or plug-ins name, and that is not in `PANEL_SECTIONS`."""
    plotted_metrics: set[str] = set()
    for section in PANEL_SECTIONS.values():
        for panel in section:
            plotted_metrics.update(panel.lines)

    panels = []
    for name in metrics:
        if name.startswith(_FURTHER_PREFIXES) and name not in plotted_metrics:
            label = name.rpartition("/")[2]
            is_share = name.startswith(("context/", "span/", "eval/"))
            panels.append(Panel(name, {name: label}, is_share))
    return panels
