"""The `rollout` and `reward` sections of the settings."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from opsd.config.fields import (
    NUMBER,
    Amount,
    Count,
    CountOrAuto,
    FlagOrAuto,
    ImportPath,
    Name,
    NamedSection,
    Pattern,
    PositiveAmount,
    PositiveCount,
    Retries,
    RewardName,
    Section,
    Timeout,
    Url,
    as_list,
)

DEFAULT_CACHE_TOKENS = 131072
MAX_RETRY_PAUSE = 30  # the most seconds to wait before a failed request to a server is retried


class RolloutSettings(Section):
    """How the student's completions, or episodes of several turns, are sampled in training."""

    samples_per_prompt: PositiveCount = 1
    """This many completions are sampled for each prompt. Together they form a group."""
    max_new_tokens: PositiveCount = 256
    """A completion has at most this many tokens. In an [episode](episodes.md), all turns and observations count."""
    min_new_tokens: Count = 0
    """No stop token is sampled until a turn has this many tokens. Evaluation ignores this."""
    temperature: Amount = 1.0
    """The logits are divided by this for sampling. `0` is greedy decoding."""
    top_p: Annotated[float, Field(gt=0, le=1), NUMBER] = 1.0
    """Sampling keeps the smallest set of tokens with this total probability, after `top_k` is applied."""
    top_k: PositiveCount | None = None
    """Sampling keeps only the k most likely tokens."""
    repetition_penalty: PositiveAmount = 1.0
    """As in transformers, the logit of each token already in the prompt, the completion or an observation is divided by
    this (multiplied, if negative) before `temperature`. `1` turns it off. The loss and greedy evaluation ignore it."""
    stop: tuple[Name, ...] = ()
    """Any of these strings ends a turn, also in evaluation. The token that completes the string is kept and trained
    on."""
    tools: Annotated[tuple[ImportPath, ...], BeforeValidator(as_list)] = ()
    """The student can [call these functions](episodes.md#write-other-tools), which need type hints and docstrings."""
    environment: ImportPath | dict[Name, ImportPath] | None = None
    """This class, or any factory without arguments, makes an [environment](episodes.md#write-an-environment). Given a
    mapping from names to factories, each row's `environment` column chooses one."""
    max_turns: PositiveCount | None = None
    """The student takes at most this many turns in an episode. With `null`, only `max_new_tokens` limits it."""
    max_turn_tokens: PositiveCount | None = None
    """A turn of an episode is cut off after this many tokens, and is then answered like any other."""
    tool_timeout: Timeout | None = 60
    """A tool call may take this many seconds, after which the model gets an error as its result. `null` sets no
    limit."""
    environment_timeout: Timeout | None = 300
    """The run stops if an environment's factory, `reset`, `step` or `get_reward` takes more seconds than this. Keep it
    below `train.rank_timeout`. `null` sets no limit."""
    max_concurrent_calls: PositiveCount | None = None
    """A rank runs at most this many tool and environment calls at once. `null` sets no limit. `1` runs them
    [on the main thread](episodes.md#thread-safety), for code that is not thread-safe."""
    wait_for_slow_tools: bool = False
    """The native engine waits for every tool call, however slow. Steps take longer, but their samples are
    [exactly reproducible](episodes.md#reproducibility-and-speed) even in bfloat16."""
    max_cache_tokens: CountOrAuto | None = None
    """Each rank's KV cache has room for this many tokens, and samples that do not fit wait for others to finish. A
    group's prompt counts once, and each sample counts its length so far; [Qwen3.5](models.md#qwen35) and models on the
    [plain path](models.md#the-two-paths) need more. `null` means [`auto`](planning.md#auto) on a GPU, and 131072 on a
    CPU."""
    cuda_graphs: bool = True
    """On a GPU, each decode step is replayed as a CUDA graph. If capture fails, opsd warns and samples without
    graphs."""
    merge_weights: FlagOrAuto = "auto"
    """Sampling uses a copy of the student's layers with projections fused and LoRA merged, which is faster and uses
    more memory. [`auto`](planning.md#auto) copies on a CPU, and on a GPU that has room. Quantized layers are never
    copied."""
    engine: Literal["native", "vllm"] = "native"
    """`native` samples in the training processes, and `vllm` on [vLLM servers](vllm.md). The settings below apply to
    `vllm`."""
    url: Annotated[tuple[Url, ...], BeforeValidator(as_list)] = ()
    """This is the server's address, such as `http://127.0.0.1:8000`, or a list of addresses."""
    weight_transfer: Literal["auto", "nccl", "disk"] = "auto"
    """New weights [reach the servers](vllm.md#choose-how-weights-are-sent) over `nccl`, or by `disk` through
    `output_dir`. `auto` picks `nccl` on a GPU if the servers have the job's version of NCCL, and `disk` otherwise."""
    timeout: Timeout = 1200
    """A request may take this many seconds, including its wait in the server's queue."""
    retries: Retries = 3
    """A failed request is retried this many times."""
    max_logprob_gap: PositiveAmount = 0.2
    """The run stops if a step's mean absolute difference between the servers' logprobs and the student's exceeds
    this."""
    importance_cap: Annotated[float, Field(ge=1), NUMBER] | None = None
    """Each token's loss is multiplied by the ratio of the student's probability to the server's, capped at this
    value."""

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        """Reject a minimum completion length above the maximum."""
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"rollout.min_new_tokens ({self.min_new_tokens}) is above "
                f"rollout.max_new_tokens ({self.max_new_tokens})"
            )
        return self

    @model_validator(mode="after")
    def _validate_episodes(self) -> Self:
        """Reject turn limits without episodes, an empty mapping of environments, and a turn limit below the minimum."""
        for key in ("max_turns", "max_turn_tokens"):
            if getattr(self, key) and not self.has_episodes:
                raise ValueError(f"rollout.{key} needs rollout.tools or rollout.environment")
        if self.environment == {}:
            raise ValueError("rollout.environment names no environment")
        if self.max_turn_tokens and self.min_new_tokens > self.max_turn_tokens:
            raise ValueError(
                f"rollout.min_new_tokens ({self.min_new_tokens}) is above "
                f"rollout.max_turn_tokens ({self.max_turn_tokens})"
            )
        return self

    @model_validator(mode="after")
    def _validate_servers(self) -> Self:
        """Reject the vLLM engine without a server's address, and an address that is listed twice."""
        if self.engine == "vllm" and not self.url:
            raise ValueError("rollout.engine vllm needs rollout.url, such as http://127.0.0.1:8000")
        for url in self.url:
            if self.url.count(url) > 1:
                raise ValueError(f"rollout.url names {url} twice")
        return self

    @property
    def has_episodes(self) -> bool:
        """Whether samples are episodes of several turns, which is so if tools or an environment are set."""
        return bool(self.tools or self.environment)

    def for_turn(self, max_tokens: int) -> Self:
        """Return a copy of these settings for sampling one turn of an episode, of at most `max_tokens` tokens."""
        lengths = {"max_new_tokens": max_tokens, "min_new_tokens": min(self.min_new_tokens, max_tokens)}
        return self.model_copy(update=lengths)

    @property
    def cache_tokens(self) -> int:
        """How many tokens fit in sampling's KV cache: `max_cache_tokens`, or a default for `auto` and None."""
        return self.max_cache_tokens if isinstance(self.max_cache_tokens, int) else DEFAULT_CACHE_TOKENS

    @property
    def why_no_advantages(self) -> str | None:
        """The reason why these settings cannot give group-relative advantages, or `None` if they can.

        The text is the end of an error message. The caller puts the name of whatever needs advantages before it.
        """
        if self.samples_per_prompt < 2:
            return "compares a group's rewards, which needs rollout.samples_per_prompt of 2 or more"
        if self.temperature == 0 or self.top_k == 1:
            return "compares a group's rewards, but with a greedy rollout its samples are all the same"
        return None


class RewardFunction(NamedSection):
    """One reward function, with its weight in a sample's reward."""

    name: RewardName
    """This names a [built-in grader](graders.md), or is an import path."""
    weight: Annotated[float, NUMBER] = 1.0
    """The reward is the sum of the functions' scores, each multiplied by its weight."""
    arguments: dict[str, Any] | None = None
    """If set, `name` is a factory, which is called with these keyword arguments to make the function."""


RewardFunctions = Annotated[tuple[RewardFunction, ...], BeforeValidator(as_list)]


class RewardCase(Section):
    """How to grade the rows that have one particular value in `reward.column`."""

    answer_match: RewardName
    """This replaces `data.answer_match` for these rows."""
    functions: RewardFunctions = ()
    """This replaces `reward.functions` for these rows. If it is empty, the case's `answer_match` gives the reward."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        """Expand a bare string into a case with that `answer_match`."""
        return {"answer_match": value} if isinstance(value, str) else value


class RewardSettings(Section):
    """How replies are graded and rewarded."""

    functions: RewardFunctions = ()
    """These [reward functions](grading.md) score each sample. Each is a name, or a mapping of the three keys below. If
    there are none, `data.answer_match` gives the reward."""
    column: Name | None = None
    """The value in this column [chooses each row's grader](grading.md#use-a-different-grader-for-each-kind-of-row) from
    `reward.cases`."""
    cases: dict[Name, RewardCase] = Field(default={})
    """This maps each value of that column to a function's name, or to the keys below. Rows with other values use
    `data.answer_match` and `reward.functions`."""
    extract: Pattern | None = None
    """The answer is extracted from a reply by `boxed`, `last_number` or a regular expression."""
    format: Pattern | None = None
    """The `format` reward checks replies against this regular expression."""
    click_scale: PositiveAmount | Literal["pixels", "resized"] | None = None
    """The [`click` grader](graders.md#clicks) requires the scale of the coordinates in replies. It is their value at
    the image's far edges (`1`, `1000`), `pixels` of the image file, or `resized` for pixels of the image that the model
    sees."""
    bbox_scale: PositiveAmount | None = None
    """The coordinates in a row's `bbox` have this value at the image's far edges. `null` means pixels of the image
    file."""
    timeout: Annotated[float, Field(gt=0, le=1e6), NUMBER] | None = 300
    """[Your own reward function](grading.md#write-your-own-reward-function) may take this many seconds for one group.
    Keep it below `train.rank_timeout`. `null` sets no limit."""
    already_sandboxed: bool = False
    """Set this if the whole job runs in a sandbox, so that the `code` grader does not
    [confine programs](programs.md#confinement). They can then do all that the job can, including reading the answers to
    their tests."""

    @property
    def lists_functions(self) -> bool:
        """Whether any reward function is set, either in `functions` or in one of the `cases`."""
        return bool(self.functions or any(case.functions for case in self.cases.values()))

    @model_validator(mode="after")
    def _validate_cases(self) -> Self:
        """Reject `column` without `cases`, and `cases` without `column`."""
        if bool(self.column) != bool(self.cases):
            raise ValueError("set both reward.column and reward.cases, or neither")
        return self

    @field_validator("click_scale", mode="wrap")
    @classmethod
    def _validate_click_scale(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Report an invalid `click_scale` in one message, instead of one for each member of its union type."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("should be a number above 0, pixels or resized") from None
