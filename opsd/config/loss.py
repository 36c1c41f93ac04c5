"""The `loss` section of the settings."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from opsd.config.fields import (
    NUMBER,
    Amount,
    CountOrAuto,
    Decay,
    ImportPath,
    Name,
    NamedSection,
    PluginSettings,
    PositiveAmount,
    PositiveCount,
    Section,
    is_import_path,
    plugin_among,
)
from opsd.config.routes import DIVERGENCE, OBJECTIVES, PRESETS, Routing
from opsd.errors import did_you_mean

DEFAULT_CHUNK_TOKENS = 256

Reduction = Literal["token_mean", "sample_mean", "sum"]
TokenWeightsSettings = Annotated[PluginSettings | None, plugin_among("position_decay")]
Share = Annotated[float, Field(ge=0, le=1), NUMBER]


def _as_pair(value: Any) -> Any:
    """Expand a single number into a pair of equal bounds, and leave a list or tuple as it is."""
    return value if isinstance(value, list | tuple) else (value, value)


class ObjectiveSettings(NamedSection):
    """The settings of one objective, which is one term of the loss."""

    name: ImportPath | None = None
    """This is the function's import path. Omit it if NAME is itself that path, or a built-in objective."""
    arguments: dict[Name, JsonValue] | None = None
    """These keyword arguments are passed to the function."""
    token_weights: TokenWeightsSettings = None
    """This replaces `loss.token_weights` for this objective."""
    reduction: Reduction | None = None
    """This replaces `loss.reduction` for this objective."""


class LossSettings(Section):
    """The objectives (terms of the loss) that train each sample, and the divergence that `distil` minimises."""

    routing: Routing = Routing.model_validate("opsd")
    """This [chooses each sample's objectives](methods.md#combine-objectives). It is a preset (`opsd`, `dyme` or
    `distil_on_wrong`), a mapping of the three keys below, or the same objectives for every sample. An objective is
    `distil`, `grpo`, `sft`, `rlsd`, `kl`, an [import path](plugins.md#write-an-objective), or a key of
    `loss.objectives`."""
    objectives: dict[Name, ObjectiveSettings] = Field(default={})
    """This gives objectives short names and settings of their own. Each NAME maps to an import path, or to the keys
    below."""
    token_weights: TokenWeightsSettings = None
    """This function [weights each token's loss](plugins.md#weight-tokens-or-samples) in every objective. It is
    `position_decay`, an import path, or a mapping of the two keys below."""
    reduction: Reduction = "token_mean"
    """`token_mean` averages an objective over all tokens, `sample_mean` averages within each sample and then over
    samples, and `sum` adds the tokens up."""
    beta: Share = 0.5
    """`0` gives the forward KL, `1` the reverse KL, and a value between them the
    [generalized JSD](methods.md#choose-the-divergence)."""
    temperature: PositiveAmount = 1.0
    """Both models' logits are divided by this before the divergence is computed."""
    clip: PositiveAmount | None = None
    """Each vocabulary entry's term of the divergence is capped at this value."""
    top_k: PositiveCount | None = None
    """The divergence is computed over the k most likely tokens. `null` uses the whole vocabulary."""
    top_k_by: Literal["student", "teacher"] = "student"
    """Those k tokens are chosen by the `student` or by the `teacher`."""
    top_k_tail: bool = True
    """All other tokens count as one extra bucket. `false` renormalises both models over the k tokens instead."""
    sampled_token: bool = False
    """The gradient of the reverse KL is estimated from the two models' logprobs of the sampled token alone, whatever
    `loss.beta` is."""
    sampled_token_clamp: PositiveAmount | None = None
    """The log-ratio in that estimate is clamped to plus or minus this value."""
    merge_stop_ids: bool = True
    """If the student and a teacher with the same vocabulary have different stop tokens, these
    [count as one token](tokenizers.md#stopping)."""
    off_policy_share: Share = 0.0
    """This share of each step's prompts is [distilled on the row's own reply](methods.md#train-on-demonstrations)
    instead of on samples."""
    ratio_clip: Annotated[tuple[Decay, Amount], BeforeValidator(_as_pair)] = (0.2, 0.2)
    """With [several updates a step](methods.md#make-several-updates-from-one-batch), PPO's importance ratio is clipped
    this far below and above 1. A single number sets both."""
    ratio_cap: Annotated[float, Field(ge=1), NUMBER] | None = None
    """Instead of PPO's clipping, each sampled token's loss is multiplied by its importance ratio, capped at this
    value."""
    rlsd_lambda: Share = 0.5
    """The `rlsd` objective lets the teacher reweight this share of each advantage at the first step."""
    rlsd_steps: PositiveCount = 60
    """That share falls to zero over this many steps."""
    rlsd_clip: Decay = 0.2
    """The teacher's factor on the advantage is clipped to within this distance of 1."""
    chunk_tokens: CountOrAuto | None = None
    """The loss processes this many tokens at a time. More is faster and uses more memory. `null` means
    [`auto`](planning.md#auto) on a GPU, and 256 on a CPU."""
    compile: bool | Literal["auto"] = "auto"
    """The divergence's element-wise operations are fused with `torch.compile`, which slows the first steps. `auto`
    compiles on a GPU only. Without a C compiler, opsd warns and runs them unfused."""

    @property
    def chunk_size(self) -> int:
        """How many tokens the loss computes logits for at once: `chunk_tokens`, or a default for `auto` and None."""
        return self.chunk_tokens if isinstance(self.chunk_tokens, int) else DEFAULT_CHUNK_TOKENS

    @property
    def needs_student_top_k(self) -> bool:
        """Whether the divergence is over the student's top-k ids, which a teacher on a server must then be sent."""
        return bool(self.top_k) and self.top_k_by == "student" and DIVERGENCE in self.routing.objectives

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        """Raise a `ValueError` with the first problem among the loss settings, if there is one."""
        if problem := next(self._problems(), None):
            raise ValueError(problem)
        return self

    def _problems(self) -> Iterator[str]:
        """Yield a message for each invalid objective, and each loss setting that conflicts or has no effect."""
        yield from self._objective_problems()

        if self.sampled_token and (self.clip or self.top_k):
            yield "loss.sampled_token reads one token, so loss.clip and loss.top_k cannot apply"
        if self.sampled_token_clamp and not self.sampled_token:
            yield "loss.sampled_token_clamp has no effect without loss.sampled_token"

        if not self.top_k and (self.top_k_by != "student" or not self.top_k_tail):
            yield "loss.top_k_by and loss.top_k_tail have no effect without loss.top_k"
        if self.top_k == 1 and not self.top_k_tail:
            yield "loss.top_k of 1 without loss.top_k_tail leaves both models certain of one id, so the loss is 0"

        if self.off_policy_share and not self.routing.off_policy_route:
            yield "loss.off_policy_share needs an objective that distils, and loss.routing has none"
        if self.off_policy_share and self.sampled_token:
            yield "loss.sampled_token holds for sampled tokens only, so it cannot go with loss.off_policy_share"

        default_ratio_clip = LossSettings.model_fields["ratio_clip"].default
        if self.ratio_cap and self.ratio_clip != default_ratio_clip:
            yield "set loss.ratio_clip or loss.ratio_cap, not both"

    def _objective_problems(self) -> Iterator[str]:
        """Yield a message for each objective in `routing` or `objectives` that is unknown or wrongly defined."""
        if not self.routing.objectives:
            yield "loss.routing has no objective"

        known_names = [*OBJECTIVES, *self.objectives]
        for name in self.routing.objectives:
            if name not in known_names and not is_import_path(name):
                hint = did_you_mean(name, [*known_names, *PRESETS])
                yield (
                    f"loss.routing has {name}, which is no objective ({', '.join(known_names)}) and no import path "
                    f"such as module:function. The presets are {', '.join(PRESETS)}.{hint}"
                )

        for key, objective in self.objectives.items():
            redefines_built_in = key in OBJECTIVES and (objective.name or objective.arguments)
            if key in PRESETS or redefines_built_in:
                yield f"loss.objectives.{key} is built in, and takes no name or arguments; choose another key"
            if key not in OBJECTIVES and not objective.name and not is_import_path(key):
                yield f"loss.objectives.{key} needs a name: the import path of its function"
