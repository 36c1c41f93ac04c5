"""The `student` and `teacher` sections of the settings."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from opsd.config.fields import (
    NUMBER,
    Count,
    Dtype,
    FreezablePart,
    Name,
    Pattern,
    PluginSettings,
    PositiveAmount,
    PositiveCount,
    Retries,
    Section,
    Timeout,
    Url,
    as_list,
    plugin_among,
)
from opsd.errors import did_you_mean
from opsd.plugins import TEACHER, role_of

DEFAULT_EMA_RATE = 0.01

Quantization = Literal["nf4", "int8"]


class LoraSettings(Section):
    """The student's LoRA adapters."""

    r: PositiveCount = 16
    """The LoRA adapters have this rank."""
    alpha: PositiveAmount = 32
    """The adapters' output is scaled by `alpha / r`."""
    target_modules: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    """Layers with these names, such as `[q_proj, v_proj]`, get adapters. `null` adapts every linear layer that is not
    frozen, except the LM head, and also the [experts of an MoE model](models.md#mixtures-of-experts)."""
    merge: bool = False
    """`final/` is saved as a whole model, with the adapters merged in."""


class StudentSettings(Section):
    """The model that is trained."""

    model: Name
    """This is the Hub name or folder of any [causal or image-text-to-text model](models.md). It may also be
    [an adapter, a run folder or a checkpoint](adapters.md)."""
    revision: Name | None = None
    """This [branch, tag or commit](models.md#revisions) is loaded from the Hub. `null` means the main branch."""
    chat_template_kwargs: dict[Name, Any] = Field(default={})
    """These arguments are passed to the [chat template](models.md#chat-templates), as in `{enable_thinking: false}`."""
    dtype: Dtype = "auto"
    """The model runs in `float32` or `bfloat16`. `auto` picks bfloat16 on a GPU that supports it, and float32
    otherwise."""
    quantization: Quantization | None = None
    """`nf4` or `int8` stores the decoder's linear layers in [4 or 8 bits](quantization.md). It requires LoRA."""
    freeze: tuple[FreezablePart, ...] = ("vision_tower",)
    """These parts are not trained: any of `vision_tower` and `projector`. LLaVA's newline embedding belongs to the
    projector."""
    lora: LoraSettings | None = None
    """`{}` turns LoRA on with the defaults below. `null` trains every weight that is not frozen, or only the adapter if
    `model` [is an adapter](adapters.md#continue-the-adapter-or-train-a-new-one)."""
    processor: dict[str, Any] = Field(default={})
    """These arguments are passed to `AutoProcessor.from_pretrained`."""


class TeacherSettings(Section):
    """The model that the student learns from, and its privileged context: what it sees and the student does not."""

    model: Name = "self"
    """The [teacher](methods.md#choose-the-teacher) is `self` (the initial student), `live` (the current student), `ema`
    (a moving average of the student), or anything that `student.model` accepts."""
    revision: Name | None = None
    """This branch, tag or commit is loaded from the Hub. For `self`, `null` means the student's commit."""
    chat_template_kwargs: dict[Name, Any] = Field(default={})
    """These arguments are passed to the teacher's chat template. For `self`, `live` and `ema`, they are merged over
    `student.chat_template_kwargs`."""
    placement: str = "auto"
    """This [chooses the teacher's device](scale.md#fit-a-large-teacher): `colocate` (the student's), `sharded` (split
    over the ranks), `complement` (another GPU), `span` (several spare GPUs), `cuda:N`, `cpu` or `auto`."""
    offload: bool = False
    """The teacher's weights or shards are [offloaded to host memory](scale.md#fit-a-large-teacher) between uses."""
    url: Annotated[tuple[Url, ...], BeforeValidator(as_list)] = ()
    """This [vLLM server](vllm.md#serve-the-teacher), or list of servers, scores the samples instead of a local
    model."""
    timeout: Timeout = 1200
    """A request to that server may take this many seconds, including its wait in the queue."""
    retries: Retries = 3
    """A failed request is retried this many times."""
    dtype: Dtype = "auto"
    """The teacher runs in `float32` or `bfloat16`. `auto` uses the student's dtype."""
    quantization: Quantization | None = None
    """`nf4` or `int8` stores the teacher's decoder in [4 or 8 bits](quantization.md). For `self`, `live` and `ema`,
    `null` uses the student's format."""
    processor: dict[str, Any] = Field(default={})
    """These arguments are passed to the teacher's processor. For `self`, `live` and `ema`, they are merged over
    `student.processor`."""
    prompt_template: Name | None = None
    """This Jinja template builds the teacher's question from the row's fields, which is how it gets
    [privileged context](privileged_context.md)."""
    system_prompt: Name | None = None
    """Only this teacher gets this system prompt. A row's own system prompt follows it."""
    response_prefix: str | None = None
    """The reply that this teacher scores is prefilled with this text. `null` uses the student's prefix, and `""` uses
    none."""
    crop: Literal["alone", "beside"] | None = None
    """The teacher sees the image cropped to the row's `bbox`, either `alone` or `beside` the full image."""
    bbox_scale: PositiveAmount | None = None
    """The coordinates in `bbox` have this value, such as `1` or `1000`, at the image's far edges. `null` means
    pixels."""
    context: Annotated[PluginSettings | None, plugin_among("images", "sibling", "student")] = None
    """This function [builds the teacher's context](plugin_reference.md#teacher-contexts). It is `images`, `sibling`,
    `student`, an import path, or a mapping of the two keys below."""
    span: Pattern | None = None
    """The teacher [sees and teaches only the part of a reply](privileged_context.md#teach-only-part-of-the-reply) that
    this regular expression matches, or its first group."""
    fallback_for: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    """This teacher scores only the samples in which one of the teachers named here finds no match for its `span`."""
    resolution: Literal["full", "student"] = "full"
    """`full` gives the teacher images at full resolution. `student` scales them to the step's budget from
    `data.image_token_budgets`."""
    ema_rate: Annotated[float, Field(gt=0, lt=1), NUMBER] | None = None
    """An `ema` teacher moves this fraction of the way to the student each time it is updated. `null` means 0.01."""
    update_every: PositiveCount = 1
    """A `live` or `ema` teacher is updated once in this many steps."""
    shuffle_privilege: bool = False
    """The teacher gets another row's privileged context, as a control experiment."""
    prefix_cache_mb: Count = 0
    """Each rank uses this many MB of host memory for a frozen teacher's KV cache up to the end of a prompt's images,
    which helps if images recur often. One chart takes 3 MB in SmolVLM-256M, and 290 MB in LLaVA-OneVision 7B."""

    @property
    def update_rate(self) -> float | None:
        """The fraction of the way that the teacher moves towards the student when updated, or `None` if frozen."""
        if self.model == "live":
            return 1.0
        if self.model == "ema":
            return self.ema_rate or DEFAULT_EMA_RATE
        return None

    @property
    def reads_spans(self) -> bool:
        """Whether a sample's text decides which of its tokens the teacher scores, by `span` or `fallback_for`."""
        return bool(self.span or self.fallback_for)

    @property
    def preferred_roles(self) -> list[str]:
        """The teachers that this one is the fallback for, each as its role: `teacher` or `teachers.NAME`."""
        return [name if name == TEACHER else role_of(name) for name in self.fallback_for]

    @field_validator("placement")
    @classmethod
    def _validate_placement(cls, placement: str) -> str:
        """Reject a value that is neither a placement strategy nor a device."""
        if not re.fullmatch(r"auto|colocate|sharded|complement|span|cpu|cuda:[0-9]+", placement):
            raise ValueError("should be auto, colocate, sharded, complement, span, cuda:N or cpu")
        return placement

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        """Reject a teacher setting that the teacher's other settings contradict or would leave without effect."""
        if self.bbox_scale is not None and self.crop is None:
            raise ValueError("teacher.bbox_scale has no effect without teacher.crop")
        if self.revision is not None and self.update_rate:
            raise ValueError(f"teacher.revision has no effect: a teacher.model of {self.model} follows the student")
        if self.url and self.update_rate:
            raise ValueError(f"teacher.url serves fixed weights, so teacher.model cannot be {self.model}")
        if self.offload and self.placement in ("cpu", "span"):
            raise ValueError(f"teacher.offload has no effect with a teacher.placement of {self.placement}")
        if self.ema_rate is not None and self.model != "ema":
            raise ValueError("teacher.ema_rate has no effect unless teacher.model is ema")
        if self.update_every > 1 and not self.update_rate:
            raise ValueError("teacher.update_every has no effect unless teacher.model is live or ema")
        return self


def span_problems(teachers: Mapping[str, TeacherSettings], has_episodes: bool) -> Iterator[str]:
    """Yield an error message for each invalid `span` or `fallback_for` setting among a run's teachers.

    A span is the part of a reply that a teacher scores. It cannot be used with episodes, and a teacher can only be the
    fallback for another teacher that has one. `teachers` is keyed by role: `teacher` or `teachers.NAME`.
    """
    roles_with_span = [role for role, teacher in teachers.items() if teacher.span]
    names_with_span = [role.removeprefix(role_of("")) for role in roles_with_span]
    for role, teacher in teachers.items():
        if teacher.span and has_episodes:
            yield (
                f"{role}.span cuts a reply of one turn, so it cannot go with rollout.tools or rollout.environment. "
                "loss.token_weights can choose among an episode's tokens"
            )
        for name, preferred_role in zip(teacher.fallback_for, teacher.preferred_roles, strict=True):
            if preferred_role == role:
                yield f"{role}.fallback_for names that teacher itself"
            elif preferred_role not in roles_with_span:
                hint = did_you_mean(name, names_with_span)
                yield f"{role}.fallback_for has {name}, which is no teacher with a `span`.{hint}"
