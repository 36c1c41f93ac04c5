"""The named routing tables: for each outcome of a sample, the objectives that it is trained with."""

OBJECTIVES = ("distil", "grpo", "sft", "rlsd")
OUTCOMES = ("right", "wrong", "all_wrong")  # a wrong sample's group has a right one; an all_wrong sample's has none


def _everywhere(objective: str) -> dict[str, list[str]]:
    return {outcome: [objective] for outcome in OUTCOMES}


PRESETS = {
    "opsd": _everywhere("distil"),
    "sft": _everywhere("sft"),
    "grpo": _everywhere("grpo"),
    "rlsd": _everywhere("rlsd"),
    "dyme": {"right": ["grpo"], "wrong": ["grpo"], "all_wrong": ["sft"]},
    "distil_on_wrong": {"right": ["grpo"], "wrong": ["distil"], "all_wrong": ["distil"]},
}
