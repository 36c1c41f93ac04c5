"""Every setting, with its default. docs/settings.md describes them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)

from opsd.config.routes import OUTCOMES, PRESETS

BUILTIN_REWARDS = ("exact", "relaxed", "choice", "click", "format")
DEFAULT_EMA_RATE = 0.01
DEFAULT_STEPS = 100
DEFAULT_TOKEN_BUDGET = 16384
MAX_SAMPLED_FRAMES = 1024

# Pairs of `train` keys of which only one can apply, with the first one's default.
RIVALS = (
    ("steps", "epochs", DEFAULT_STEPS),
    ("max_tokens_per_micro_batch", "gradient_accumulation_steps", DEFAULT_TOKEN_BUDGET),
)


def _refuse_bool(value: Any) -> Any:
    # YAML reads `no` and `on` as booleans, which would otherwise pass for 0 and 1.
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_NUMBER = BeforeValidator(_refuse_bool)
Count = Annotated[int, Field(ge=0), _NUMBER]
PositiveCount = Annotated[int, Field(gt=0), _NUMBER]
Amount = Annotated[float, Field(ge=0), _NUMBER]
PositiveAmount = Annotated[float, Field(gt=0), _NUMBER]
Decay = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Name = Annotated[str, Field(min_length=1)]
Dtype = Literal["auto", "float32", "bfloat16"]
Part = Literal["vision_tower", "projector"]


def _known_reward(name: str) -> str:
    if name not in BUILTIN_REWARDS and not re.fullmatch(r"\w+(\.\w+)*[.:]\w+", name):
        raise ValueError(f"should be one of {', '.join(BUILTIN_REWARDS)}, or an import path such as module:function")
    return name


def _valid_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"should be a regular expression: {error}") from None
    return pattern


RewardName = Annotated[str, AfterValidator(_known_reward)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_valid_pattern)]
Objective = Literal["distil", "grpo", "sft", "rlsd"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class LoraSettings(Section):
    r: PositiveCount = 16
    alpha: PositiveAmount = 32
    target_modules: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    merge: bool = False


class StudentSettings(Section):
    model: Name
    dtype: Dtype = "auto"
    freeze: tuple[Part, ...] = ("vision_tower",)
    lora: LoraSettings | None = None
    processor: dict[str, Any] = {}


class TeacherSettings(Section):
    model: Name = "self"
    placement: str = "auto"
    dtype: Dtype = "auto"
    processor: dict[str, Any] = {}
    prompt_template: Name | None = None
    crop: Literal["alone", "beside"] | None = None
    bbox_scale: PositiveAmount | None = None
    resolution: Literal["full", "student"] = "full"
    ema_rate: Annotated[float, Field(gt=0, lt=1), _NUMBER] | None = None
    shuffle_privilege: bool = False

    @property
    def follow_rate(self) -> float | None:
        """How far the teacher moves towards the student after each step; None for a frozen one."""
        return {"live": 1.0, "ema": self.ema_rate or DEFAULT_EMA_RATE}.get(self.model)

    @field_validator("placement")
    @classmethod
    def _known_placement(cls, placement: str) -> str:
        if not re.fullmatch(r"auto|colocate|complement|cpu|cuda:[0-9]+", placement):
            raise ValueError("should be auto, colocate, complement, cuda:N or cpu")
        return placement

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> Self:
        if self.bbox_scale is not None and self.crop is None:
            raise ValueError("teacher.bbox_scale has no effect without teacher.crop")
        if self.ema_rate is not None and self.model != "ema":
            raise ValueError("teacher.ema_rate has no effect unless teacher.model is ema")
        return self


class SourceSettings(Section):
    path: Name
    name: Name | None = None
    weight: PositiveAmount | None = None
    split: Name | None = None
    subset: Name | None = None
    columns: dict[Name, Name] = {}
    media_root: Name | None = None
    encoding: Name | None = None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("should be a text encoding, such as cp1252") from None
        return encoding

    @property
    def label(self) -> str:
        return self.name or Path(self.path).stem


def _as_sources(given: Any) -> Any:
    """One source needs no list, and one that is only a path needs no mapping."""
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    return [source if isinstance(source, dict | SourceSettings) else {"path": source} for source in listed]


Sources = Annotated[tuple[SourceSettings, ...], BeforeValidator(_as_sources)]


class DataSettings(Section):
    train: Sources
    eval: Sources = ()
    eval_fraction: Annotated[float, Field(gt=0, lt=1), _NUMBER] | None = None
    media_root: Name | None = None
    columns: dict[Name, Name] = {}
    turns: Literal["last", "all"] = "last"
    instruction: Name | None = None
    shuffle: bool = True
    skip_bad_rows: bool = False
    allow_urls: bool = False
    video_fps: PositiveAmount = 2.0
    max_frames: Annotated[int, Field(gt=0, le=MAX_SAMPLED_FRAMES), _NUMBER] = 32
    max_prompt_tokens: PositiveCount | None = None
    overlong: tuple[Literal["drop_turns", "shrink_images"], ...] = ()
    image_token_budgets: tuple[PositiveCount, ...] = ()
    answer_match: RewardName = "exact"
    workers: Count | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.train:
            raise ValueError("data.train is required")
        if self.eval and self.eval_fraction:
            raise ValueError("set data.eval or data.eval_fraction, not both")
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("data.train: give every source a weight, or none")
        if any(source.weight for source in self.eval):
            raise ValueError("data.eval takes no weights: each of its rows is scored once")
        for key, sources in (("train", self.train), ("eval", self.eval)):
            labels = [source.label for source in sources]
            if len(set(labels)) < len(labels):
                raise ValueError(f"data.{key} has two sources called {max(labels, key=labels.count)}; give each a name")
        return self

    @field_serializer("train", "eval")
    def _as_briefly_as_possible(self, sources: tuple[SourceSettings, ...]) -> Any:
        stated = [source.model_dump(exclude_defaults=True) for source in sources]
        brief = [source["path"] if len(source) == 1 else source for source in stated]
        return brief if len(brief) > 1 else next(iter(brief), None)


class RolloutSettings(Section):
    samples_per_prompt: PositiveCount = 1
    max_new_tokens: PositiveCount = 256
    min_new_tokens: Count = 0
    temperature: Amount = 1.0
    top_p: Annotated[float, Field(gt=0, le=1), _NUMBER] = 1.0
    top_k: PositiveCount | None = None
    stop: tuple[Name, ...] = ()
    max_cache_tokens: PositiveCount = 131072
    cuda_graphs: bool = True

    @model_validator(mode="after")
    def _lengths_in_order(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"rollout.min_new_tokens ({self.min_new_tokens}) is above "
                f"rollout.max_new_tokens ({self.max_new_tokens})"
            )
        return self


def _as_weighted(given: Any) -> Any:
    """One objective needs no list, and a list has weights of 1."""
    listed = [] if given is None else [given] if isinstance(given, str) else given
    return dict.fromkeys(map(str, listed), 1.0) if isinstance(listed, list) else listed


Route = Annotated[dict[Objective, PositiveAmount], BeforeValidator(_as_weighted)]


class Routing(Section):
    right: Route
    wrong: Route
    all_wrong: Route

    @model_validator(mode="before")
    @classmethod
    def _expand_preset(cls, given: Any) -> Any:
        if isinstance(given, str) and given not in PRESETS:
            raise ValueError(f"should be a table, or one of {', '.join(PRESETS)}")
        return PRESETS[given] if isinstance(given, str) else given

    def of(self, outcome: str) -> dict[str, float]:
        return getattr(self, outcome)

    @property
    def objectives(self) -> set[str]:
        return {objective for outcome in OUTCOMES for objective in self.of(outcome)}

    @property
    def depends_on_outcome(self) -> bool:
        return not self.right == self.wrong == self.all_wrong

    @property
    def needs_samples(self) -> bool:
        return self.depends_on_outcome or self.objectives != {"sft"}

    @property
    def needs_rewards(self) -> bool:
        return bool(self.objectives & {"grpo", "rlsd"})

    @property
    def needs_teacher(self) -> bool:
        return bool(self.objectives & {"distil", "rlsd"})


class LossSettings(Section):
    routing: Routing = Routing.model_validate("opsd")
    beta: Annotated[float, Field(ge=0, le=1), _NUMBER] = 0.5
    temperature: PositiveAmount = 1.0
    clip: PositiveAmount | None = None
    top_k: PositiveCount | None = None
    sampled_token: bool = False
    rlsd_lambda: Annotated[float, Field(ge=0, le=1), _NUMBER] = 0.5
    rlsd_steps: PositiveCount = 60
    rlsd_clip: Decay = 0.2
    chunk_tokens: PositiveCount = 256
    compile: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.routing.objectives:
            raise ValueError("loss.routing has no objective")
        if self.sampled_token and (self.clip or self.top_k):
            raise ValueError("loss.sampled_token reads one token, so loss.clip and loss.top_k cannot apply")
        return self


class RewardFunction(Section):
    name: RewardName
    weight: Annotated[float, _NUMBER] = 1.0
    arguments: dict[str, Any] | None = None


def _as_functions(given: Any) -> Any:
    listed = given if isinstance(given, list | tuple) else [given]
    return [{"name": each} if isinstance(each, str) else each for each in listed]


class RewardSettings(Section):
    functions: Annotated[tuple[RewardFunction, ...], BeforeValidator(_as_functions)] = ()
    extract: Pattern | None = None
    format: Pattern | None = None
    click_scale: PositiveAmount | Literal["pixels"] | None = None
    bbox_scale: PositiveAmount | None = None


class EvalSettings(Section):
    samples: Count = 0
    limit: PositiveCount | None = None


class TrainSettings(Section):
    steps: PositiveCount | None = None
    epochs: PositiveAmount | None = None
    prompts_per_step: PositiveCount = 8
    max_tokens_per_micro_batch: PositiveCount | None = None
    gradient_accumulation_steps: PositiveCount | None = None
    learning_rate: Amount = 1e-5
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Count = 0
    weight_decay: Amount = 0.0
    adam_betas: tuple[Decay, Decay] = (0.9, 0.999)
    adam_epsilon: PositiveAmount = 1e-8
    max_grad_norm: Amount = 1.0
    zero_stage: Annotated[int, Field(ge=0, le=3), _NUMBER] = 2
    offload_optimizer: bool = False
    sequence_parallel_size: PositiveCount = 1
    activation_checkpointing: bool = False
    reuse_prompt_pass: bool = True
    vision_cache_mb: Count = 2048
    vision_cache_dir: Name | None = None
    cpu_threads: PositiveCount | None = None
    save_every: Count = 50
    keep_checkpoints: PositiveCount = 2
    keep_best: bool = True
    eval_every: Count = 50
    patience: PositiveCount | None = None
    rank_timeout: Annotated[float, Field(ge=1, le=1e6), _NUMBER] = 600

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for first, second, _ in RIVALS:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"set train.{first} or train.{second}, not both")
        if self.offload_optimizer and self.zero_stage == 0:
            raise ValueError("train.offload_optimizer needs train.zero_stage 1, 2 or 3")
        return self

    @property
    def token_budget(self) -> int:
        return self.max_tokens_per_micro_batch or DEFAULT_TOKEN_BUDGET

    @property
    def keeps_prompt_pass(self) -> bool:
        """ZeRO-3 frees the weights that the pass would need for its backward."""
        return self.reuse_prompt_pass and self.zero_stage < 3


class LoggingSettings(Section):
    wandb: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: Name | None = None
    run_name: Name | None = None
    rollouts_every: Count = 10
    explained_prompts: Annotated[int, Field(ge=0, le=64), _NUMBER] = 4


class Config(Section):
    output_dir: Name = "runs/example"
    seed: Annotated[int, Field(ge=0, lt=2**63), _NUMBER] = 0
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
            yield "the click reward needs reward.click_scale: 1 for SeeClick, 1000 for OS-Atlas, or pixels"
        if self.train.patience and not ((data.eval or data.eval_fraction) and self.train.eval_every):
            yield "train.patience needs held-out rows, and a train.eval_every above 0"

    def resolved(self) -> dict[str, Any]:
        """Every setting as it applies, as plain data that loads again."""
        settings = self.model_dump(mode="json")
        for first, second, default in RIVALS:
            if settings["train"][first] is None and settings["train"][second] is None:
                settings["train"][first] = default
        return settings
