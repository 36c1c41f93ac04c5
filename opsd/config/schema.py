"""All of a run's settings. docs/settings.md is generated from their classes and the strings under their fields."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from opsd.config.data import DataSettings
from opsd.config.fields import BUILTIN_REWARDS, NUMBER, Name, Section
from opsd.config.methods import LossSettings, RewardSettings, RolloutSettings
from opsd.config.models import StudentSettings, TeacherSettings
from opsd.config.training import EXCLUSIVE_PAIRS, EvalSettings, LoggingSettings, TrainSettings


class Config(Section):
    output_dir: Name = "runs/example"
    """The [run folder](outputs.md). A run that it already holds is [resumed](scale.md#resuming)."""
    seed: Annotated[int, Field(ge=0, lt=2**63), NUMBER] = 0
    """Decides the data order, the samples, LoRA's initial weights and the built-in charts."""
    student: StudentSettings
    teacher: TeacherSettings = TeacherSettings()
    data: DataSettings
    rollout: RolloutSettings = RolloutSettings()
    loss: LossSettings = LossSettings()
    reward: RewardSettings = RewardSettings()
    eval: EvalSettings = EvalSettings()
    train: TrainSettings = TrainSettings()
    logging: LoggingSettings = LoggingSettings()

    @field_validator("output_dir")
    @classmethod
    def _expand_home(cls, folder: str) -> str:
        return str(Path(folder).expanduser())

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if problem := next(self._problems(), None):
            raise ValueError(problem)
        return self

    def _problems(self) -> Iterator[str]:
        """Of settings in different sections."""
        data, rollout, routing = self.data, self.rollout, self.loss.routing
        if self.teacher.resolution == "student" and not data.image_token_budgets:
            yield "teacher.resolution has no effect without data.image_token_budgets"
        if routing.needs_rewards and rollout.samples_per_prompt < 2:
            yield "loss.routing compares a group's rewards, which needs rollout.samples_per_prompt of 2 or more"
        if routing.needs_rewards and (rollout.temperature == 0 or rollout.top_k == 1):
            yield "loss.routing compares a group's rewards, but with a greedy rollout its samples are all the same"
        rewards = [function.name for function in self.reward.functions]
        if len(set(rewards)) < len(rewards):
            yield f"reward.functions lists {max(rewards, key=rewards.count)} twice"
        for function in self.reward.functions:
            if function.arguments is not None and function.name in BUILTIN_REWARDS:
                yield f"reward.functions: {function.name} takes no arguments"
        if "format" in (*rewards, data.answer_match) and self.reward.format is None:
            yield "the format reward needs reward.format, a regular expression"
        if "click" in (*rewards, data.answer_match) and self.reward.click_scale is None:
            yield (
                "the click reward needs reward.click_scale: 1 for SeeClick, 1000 for Qwen2-VL and InternVL, "
                "resized for Qwen2.5-VL, or pixels"
            )
        if self.train.patience and not ((data.eval or data.eval_fraction) and self.train.eval_every):
            yield "train.patience needs held-out rows, and a train.eval_every above 0"

    @property
    def eval_new_tokens(self) -> int:
        return self.eval.max_new_tokens or self.rollout.max_new_tokens

    def resolved(self) -> dict[str, Any]:
        """Every setting as it applies, as plain data that loads again."""
        settings = self.model_dump(mode="json")
        for first, second, default in EXCLUSIVE_PAIRS:
            if settings["train"][first] is None and settings["train"][second] is None:
                settings["train"][first] = default
        return settings
