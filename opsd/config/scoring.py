"""The settings that decide a held-out score, apart from the model and the rows."""

from typing import Any

from opsd.config.methods import RewardCase
from opsd.config.schema import Config
from opsd.config.secrets import hide_secrets, without_credentials

_GRADING = ("extract", "format", "click_scale", "bbox_scale", "column")
_PROMPTING = ("instruction", "prompt_template", "video_fps", "max_frames", "overlong")


def scoring_settings(config: Config) -> dict[str, Any]:
    """Return them by dotted key, as they apply and without secrets. `eval.max_new_tokens` is never null, for one."""
    rollout = config.eval_rollout
    stated = config.resolved()
    template_keywords = stated["student"]["chat_template_kwargs"] | stated["eval"]["chat_template_kwargs"]
    settings = {
        "data.answer_match": _answer_check(config.default_reward_case),
        "reward.cases": {value: _answer_check(case) for value, case in config.reward.cases.items()},
        "eval.max_new_tokens": rollout.max_new_tokens,
        "eval.chat_template_kwargs": template_keywords,
        "rollout.stop": sorted(rollout.stop),
        "data.image_token_budgets": max(config.data.image_token_budgets, default=None),
        "data.eval.prompt_template": sorted({source.prompt_template or "" for source in config.data.eval} - {""}),
    }
    settings |= {f"reward.{name}": stated["reward"][name] for name in _GRADING}
    settings |= {f"data.{name}": stated["data"][name] for name in _PROMPTING}
    if config.eval.samples:
        settings["eval.temperature"] = rollout.temperature
        settings["eval.top_p"] = rollout.top_p
        settings["eval.top_k"] = rollout.top_k
    return hide_secrets(without_credentials(settings))


def _answer_check(case: RewardCase) -> Any:
    """Return its name, with the arguments that it takes from the reward function of the same name."""
    for function in case.functions:
        if function.name == case.answer_match and function.arguments is not None:
            return function.model_dump(mode="json", include={"name", "arguments"})
    return case.answer_match
