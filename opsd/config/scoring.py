"""The settings that affect a held-out score, apart from the model and the rows.

They are stored with each result, so that results obtained under different settings are not compared unawares.
"""

from collections.abc import Collection
from typing import Any

from opsd.config.methods import RewardCase
from opsd.config.schema import Config
from opsd.config.secrets import hide_secrets, without_credentials
from opsd.plugins import TEACHER, role_of
from opsd.scores import ACCURACY, DIVERGENCE, DRIFT

# The keys of `reward` that affect grading.
_GRADING_KEYS = ("extract", "format", "click_scale", "bbox_scale", "column")
# The keys of `data` that affect the prompts.
_PROMPT_KEYS = ("instruction", "response_prefix", "prompt_template", "video_fps", "max_frames", "overlong")
# The keys of `rollout` that affect episodes.
_EPISODE_KEYS = ("tools", "environment", "max_turns", "max_turn_tokens")
# The keys of `loss` that define the divergence.
DIVERGENCE_SETTINGS = (
    "beta",
    "temperature",
    "clip",
    "top_k",
    "top_k_by",
    "top_k_tail",
    "sampled_token",
    "merge_stop_ids",
)
# The keys of a teacher that affect its logits.
_TEACHER_KEYS = (
    "model",
    "revision",
    "quantization",
    "ema_rate",
    "update_every",
    "chat_template_kwargs",
    "processor",
    "prompt_template",
    "crop",
    "bbox_scale",
    "context",
    "resolution",
    "shuffle_privilege",
    "system_prompt",
    "response_prefix",
    "span",
    "fallback_for",
)


def scoring_settings(config: Config, metrics: Collection[str] = (ACCURACY,)) -> dict[str, Any]:
    """Return the effective settings that affect a held-out result with these `metrics`, by dotted key.

    Secrets are hidden. The divergence's settings are included only if there is no accuracy, since only then does the
    divergence rank the results.
    """
    settings: dict[str, Any] = {"eval.max_new_tokens": config.eval_rollout.max_new_tokens}
    if ACCURACY in metrics:
        settings |= _generation_settings(config) | _accuracy_settings(config)
    elif DIVERGENCE in metrics:
        settings |= _generation_settings(config) | _divergence_settings(config)
    if DRIFT in metrics:
        settings["eval.retain"] = config.resolved()["eval"]["retain"]
    return hide_secrets(without_credentials(settings))


def recorded_settings(config: Config, metrics: Collection[str]) -> dict[str, Any]:
    """Return the settings that affect any of the held-out `metrics`, by dotted key and without secrets.

    They show whether the results of different runs are comparable. A `self` teacher is the initial student, so its
    divergence also depends on `student.model`.
    """
    settings: dict[str, Any] = {}
    for metric in metrics:
        settings |= scoring_settings(config, (metric,))
    if DIVERGENCE in metrics and config.teacher.model == "self":
        settings |= hide_secrets({"student.model": config.student.model})
    return settings


def _generation_settings(config: Config) -> dict[str, Any]:
    """Return the settings that affect the prompts of held-out rows and the replies to them, by dotted key."""
    resolved = config.resolved()
    template_kwargs = resolved["student"]["chat_template_kwargs"] | resolved["eval"]["chat_template_kwargs"]
    source_templates = {source.prompt_template for source in config.data.eval if source.prompt_template}
    settings = {
        "eval.chat_template_kwargs": template_kwargs,
        "rollout.stop": sorted(config.eval_rollout.stop),
        "data.image_token_budgets": max(config.data.image_token_budgets, default=None),
        "data.eval.prompt_template": sorted(source_templates),
    }
    if config.rollout.has_episodes:
        settings |= {f"rollout.{name}": resolved["rollout"][name] for name in _EPISODE_KEYS}
    settings |= {f"data.{name}": resolved["data"][name] for name in _PROMPT_KEYS}
    return settings


def _accuracy_settings(config: Config) -> dict[str, Any]:
    """Return the settings for grading held-out replies, and for sampling them if `eval.samples` is set."""
    rollout = config.eval_rollout
    resolved = config.resolved()
    settings = {
        "data.answer_match": _describe_answer_check(config.default_reward_case),
        "reward.cases": {value: _describe_answer_check(case) for value, case in config.reward.cases.items()},
    }
    settings |= {f"reward.{name}": resolved["reward"][name] for name in _GRADING_KEYS}
    if config.eval.samples:
        settings["eval.temperature"] = rollout.temperature
        settings["eval.top_p"] = rollout.top_p
        settings["eval.top_k"] = rollout.top_k
        settings["eval.repetition_penalty"] = rollout.repetition_penalty
    return settings


def _divergence_settings(config: Config) -> dict[str, Any]:
    """Return the settings of the divergence, and of every teacher that can score a held-out row, by dotted key."""
    settings = {f"loss.{name}": getattr(config.loss, name) for name in DIVERGENCE_SETTINGS}
    settings["data.teacher_column"] = config.data.teacher_column

    roles = [TEACHER]
    if config.data.teacher_column:
        roles += [role_of(name) for name in config.teachers]
    for role in roles:
        teacher = config.all_teachers[role].model_dump(mode="json")
        settings |= {f"{role}.{name}": teacher[name] for name in _TEACHER_KEYS}
    return settings


def _describe_answer_check(case: RewardCase) -> Any:
    """Return the name of the function that decides whether a reply is right, with its arguments if it has any.

    The check takes its arguments from the reward function of the same name.
    """
    for function in case.functions:
        if function.name == case.answer_match and function.arguments is not None:
            return function.model_dump(mode="json", include={"name", "arguments"})
    return case.answer_match
