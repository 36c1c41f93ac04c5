"""The `rollout`, `loss` and `reward` settings."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from opsd.config.fields import (
    NUMBER,
    Amount,
    Count,
    Decay,
    Name,
    Pattern,
    PositiveAmount,
    PositiveCount,
    RewardName,
    Section,
)
from opsd.config.routes import Routing


class RolloutSettings(Section):
    samples_per_prompt: PositiveCount = 1
    """Completions for each prompt."""
    max_new_tokens: PositiveCount = 256
    """The longest completion."""
    min_new_tokens: Count = 0
    """No EOS is sampled before this many tokens. Evaluation ignores it."""
    temperature: Amount = 1.0
    """`0` is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1), NUMBER] = 1.0
    """Samples among the fewest ids that hold this share, after `top_k`."""
    top_k: PositiveCount | None = None
    """Samples among the likeliest k ids only."""
    stop: tuple[Name, ...] = ()
    """Strings that end a completion, in evaluation too. The token that completes one is kept and trained."""
    max_cache_tokens: PositiveCount = 131072
    """The KV cache's size on a rank, which decides how many prompts are sampled together. A prompt takes its length
    plus `samples_per_prompt * max_new_tokens`, and more in [Qwen3.5](models.md#qwen35) and on the plain path."""
    cuda_graphs: bool = True
    """On a GPU, replays the decoder's step as a [CUDA graph](performance.md#where-the-time-goes). If one cannot be
    recorded, sampling goes on without, after a warning."""

    @model_validator(mode="after")
    def _lengths_in_order(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"rollout.min_new_tokens ({self.min_new_tokens}) is above "
                f"rollout.max_new_tokens ({self.max_new_tokens})"
            )
        return self


class LossSettings(Section):
    routing: Routing = Routing.model_validate("opsd")
    """A [preset or a table](methods.md#objectives-and-routing) of the three keys below."""
    beta: Annotated[float, Field(ge=0, le=1), NUMBER] = 0.5
    """`0` is forward KL and `1` is reverse KL. Between them lies the [generalized JSD](methods.md#divergences)."""
    temperature: PositiveAmount = 1.0
    """Divides both models' logits."""
    clip: PositiveAmount | None = None
    """Caps each vocabulary entry's term."""
    top_k: PositiveCount | None = None
    """Takes the divergence over the student's top k ids and a tail bucket."""
    sampled_token: bool = False
    """Uses the sampled-token estimate."""
    rlsd_lambda: Annotated[float, Field(ge=0, le=1), NUMBER] = 0.5
    """The teacher's share in `rlsd`, at the first step."""
    rlsd_steps: PositiveCount = 60
    """The steps over which that share falls to zero."""
    rlsd_clip: Decay = 0.2
    """The teacher's factor stays within this of 1."""
    chunk_tokens: PositiveCount = 256
    """How many tokens' logits exist at once. Lower it to save memory."""
    compile: bool = False
    """Fuses the divergence's element-wise work with `torch.compile`, which needs a C compiler and slows the first
    steps. It is for GPUs and long completions."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.routing.objectives:
            raise ValueError("loss.routing has no objective")
        if self.sampled_token and (self.clip or self.top_k):
            raise ValueError("loss.sampled_token reads one token, so loss.clip and loss.top_k cannot apply")
        return self


class RewardFunction(Section):
    name: RewardName
    """A built-in function or an import path."""
    weight: Annotated[float, NUMBER] = 1.0
    """The reward is the weighted sum."""
    arguments: dict[str, Any] | None = None
    """Calls `name` with these, to make the function."""


def _as_functions(given: Any) -> Any:
    listed = given if isinstance(given, list | tuple) else [given]
    return [{"name": each} if isinstance(each, str) else each for each in listed]


class RewardSettings(Section):
    functions: Annotated[tuple[RewardFunction, ...], BeforeValidator(_as_functions)] = ()
    """[Names](grading.md), or mappings of the three keys below. Empty means `data.answer_match`."""
    extract: Pattern | None = None
    """`boxed`, `last_number` or a regular expression, to cut the answer out of a reply."""
    format: Pattern | None = None
    """The regular expression of the `format` reward."""
    click_scale: PositiveAmount | Literal["pixels", "resized"] | None = None
    """The coordinate of an image's far edges in replies: `1`, `1000`, `pixels` of the image's file, or pixels of the
    image as it was `resized` for the model. [`click`](grading.md#clicks) requires it."""
    bbox_scale: PositiveAmount | None = None
    """The same for a row's `bbox`. `null` means pixels of the image's file."""
    timeout: Annotated[float, Field(gt=0, le=1e6), NUMBER] | None = 300
    """Seconds that [your own function](grading.md#your-own-function) may take over one group. Keep it below
    `train.rank_timeout`. `null` is no limit."""

    @field_validator("click_scale", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("should be a number above 0, pixels or resized") from None
