"""The `eval`, `train` and `logging` sections of the settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, model_validator

from opsd.config.data import Sources, SourceSettings, dump_sources, require_distinct_names
from opsd.config.fields import (
    NUMBER,
    Amount,
    Count,
    CountOrAuto,
    Decay,
    FlagOrAuto,
    Name,
    PositiveAmount,
    PositiveCount,
    Section,
)

DEFAULT_STEPS = 100
DEFAULT_TOKEN_BUDGET = 16384

# Pairs of `train` keys that are mutually exclusive.
EXCLUSIVE_PAIRS = (
    ("steps", "epochs"),
    ("max_tokens_per_micro_batch", "gradient_accumulation_steps"),
)


class EvalSettings(Section):
    """How held-out rows are evaluated. Each gets one greedy reply, and optionally several sampled ones."""

    max_new_tokens: PositiveCount | None = None
    """A held-out reply has at most this many tokens. `null` uses `rollout.max_new_tokens`."""
    chat_template_kwargs: dict[Name, Any] = Field(default={})
    """These arguments are merged over `student.chat_template_kwargs` for held-out rows."""
    samples: Count = 0
    """Each example also gets this many sampled replies, for their
    [mean accuracy and pass rate](evaluation.md#report-passk)."""
    temperature: PositiveAmount | None = None
    """Those replies are sampled at this temperature. `null` uses `rollout.temperature`."""
    top_p: Annotated[float, Field(gt=0, le=1), NUMBER] | None = None
    """They are sampled with this top-p. `null` uses `rollout.top_p`."""
    top_k: Count | None = None
    """They are sampled with this top-k. `null` uses `rollout.top_k`, and `0` sets no limit."""
    repetition_penalty: PositiveAmount | None = None
    """They are sampled with this penalty. `null` uses `rollout.repetition_penalty`, and `1` turns it off."""
    limit: PositiveCount | None = None
    """`opsd eval` and `opsd probe` score a seeded random subset of this many rows. `null` means all rows, or 256 for
    the probe."""
    teachers: bool = True
    """The teachers' accuracy is measured before step 1, which is slow for a
    [large teacher](scale.md#fit-a-large-teacher). With `false`, held-out rows need no privileged context if all of them
    have gold answers."""
    divergence: FlagOrAuto = "auto"
    """The teacher scores the held-out replies to give [`eval/divergence`](evaluation.md#evaluate-without-answers).
    `auto` turns this on if any row lacks a gold answer, or if the run uses its teacher and `eval.teachers` is on."""
    retain: Sources = ()
    """[`eval/drift`](evaluation.md#measure-forgetting) measures what the student forgets on these prompts from outside
    the task. They are given in the same forms as `data.eval`."""
    gather_weights: bool = True
    """Under ZeRO-3, each rank gathers the whole student for evaluation. Set `false` if it does not fit on one device:
    each weight is then gathered for each token, which is slow."""

    @model_validator(mode="after")
    def _validate_retain(self) -> Self:
        """Reject weights and duplicate names among the sources of `retain`."""
        if any(source.weight for source in self.retain):
            raise ValueError("eval.retain takes no weights: each of its rows is measured once")
        require_distinct_names(self.retain, "eval.retain")
        return self

    @field_serializer("retain")
    def _serialize_sources(self, sources: tuple[SourceSettings, ...]) -> Any:
        """Serialize the sources in their shortest form, as a user would write them."""
        return dump_sources(sources)


class TrainSettings(Section):
    """The run's length, optimizer, parallelism, memory use and checkpoints.

    `steps` and `epochs` are mutually exclusive, as are `max_tokens_per_micro_batch` and `gradient_accumulation_steps`.
    Setting one of a pair on the command line unsets the other in the file.
    """

    steps: PositiveCount | None = None
    """The run has this many steps. Each samples one batch of prompts and, by default, makes one optimizer update.
    `null` means 100, unless `epochs` is set."""
    epochs: PositiveAmount | None = None
    """The run makes this many passes over the data, which may be a fraction. The last step may have fewer prompts."""
    prompts_per_step: PositiveCount = 8
    """Each step has this many prompts over all ranks. It need not be a multiple of the number of ranks."""
    mini_batches: PositiveCount = 1
    """A step's prompts are split into this many mini-batches, each with its own
    [optimizer update](methods.md#make-several-updates-from-one-batch)."""
    ppo_epochs: PositiveCount = 1
    """Each step goes through its mini-batches this many times."""
    sft_steps: Count = 0
    """This many initial steps train with `sft` alone, regardless of `loss.routing`."""
    max_tokens_per_micro_batch: CountOrAuto | None = None
    """Micro-batches are [packed up to this many tokens](training.md#micro-batches). `null` means
    [`auto`](planning.md#auto) on a GPU and 16384 on a CPU, unless `gradient_accumulation_steps` is set."""
    gradient_accumulation_steps: PositiveCount | None = None
    """Each rank splits each update into this fixed number of micro-batches."""
    learning_rate: Amount = 1e-5
    """This is AdamW's peak learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After warm-up the rate stays `constant`, or has a `linear` or `cosine` decay that reaches zero one step after the
    last."""
    warmup_steps: Count = 0
    """The learning rate rises linearly, and reaches its peak on this step."""
    weight_decay: Amount = 0.0
    """This weight decay applies to matrices, and not to biases or norms."""
    adam_betas: tuple[Decay, Decay] = (0.9, 0.999)
    """These are AdamW's betas."""
    adam_epsilon: PositiveAmount = 1e-8
    """This is AdamW's epsilon."""
    max_grad_norm: Amount = 1.0
    """The gradient is clipped to this norm. `0` turns clipping off."""
    zero_stage: Annotated[int, Field(ge=0, le=3), NUMBER] = 2
    """`1` to `3` are DeepSpeed's ZeRO stages, and `0` is plain data parallelism. A single process has nothing to shard,
    so it uses DeepSpeed only if you or the launcher set a stage, or if the optimizer is offloaded."""
    offload_optimizer: bool = False
    """The optimizer's state is kept in host memory. This requires ZeRO stage 1, 2 or 3."""
    sequence_parallel_size: PositiveCount = 1
    """Each sequence is [split across this many ranks](scale.md#train-on-long-sequences)."""
    activation_checkpointing: FlagOrAuto | None = None
    """Each layer is recomputed in the backward pass to save memory. `null` means `false` on a CPU, and on a GPU
    [`auto`](planning.md#auto), which recomputes only if memory is short."""
    backbone: Literal["auto", "plain"] = "auto"
    """`plain` runs both models through [their own transformers forward](models.md#the-two-paths), so that you can check
    opsd's faster packed path against it."""
    compile: FlagOrAuto = "auto"
    """The decoder's layers are fused with `torch.compile`, which slows the first steps. `auto` compiles on a GPU only.
    Without a C compiler, opsd warns and runs them unfused."""
    reuse_prompt_pass: bool = True
    """Training reuses the activations from sampling's prefill of the first micro-batch's prompts. They stay in memory
    alongside the KV cache and the teacher's forward pass. They are never kept under ZeRO-3, with vLLM's samples, or
    with several updates a step."""
    vision_cache_mb: Count = 2048
    """Each rank caches a frozen vision tower's outputs between steps, in this many MB of host memory for each tower."""
    vision_cache_dir: Name | None = None
    """This folder caches those outputs between runs, which helps sweeps over a small dataset. Entries are keyed by the
    tower's weights and the image's pixels, and are never deleted."""
    cpu_threads: PositiveCount | None = None
    """Each rank uses this many threads. With `null`, ranks that run a model on the CPU share the node's cores, even if
    the launcher allows each only one."""
    save_every: Count = 50
    """A [checkpoint](resuming.md#checkpoints) is saved once in this many steps. With `0`, one is saved only on a
    request to stop or after a fault."""
    keep_checkpoints: PositiveCount = 2
    """This many of the newest checkpoints are kept. With `1`, there is no fallback if it is damaged."""
    keep_best: bool = True
    """The checkpoint with the best held-out accuracy is also saved and kept, or that with the lowest divergence if no
    row has a gold answer. The earliest wins a tie."""
    eval_every: Count = 50
    """Evaluation runs once in this many steps. With `0`, it runs only before and after training."""
    patience: PositiveCount | None = None
    """The run ends after this many evaluations without a new best score."""
    fork_from: Name | None = None
    """A new `output_dir` [continues from this checkpoint](resuming.md#fork-a-run-with-new-settings), or from a run
    folder's last one. It keeps the step, the optimizer's state and the position in the data, and uses this run's
    settings."""
    allow_changed_inputs: bool = False
    """The run [resumes](resuming.md#changed-inputs) even if its rows, its media, its models' config or processor files,
    or its evaluation settings have changed."""
    min_teacher_lead: Annotated[float, Field(gt=0, le=1), NUMBER] | None = None
    """The run [stops before step 1](evaluation.md#stop-a-run-whose-teacher-does-not-lead) unless the teacher's held-out
    accuracy is this far above the student's. `0.05` means 5 points."""
    rank_timeout: Annotated[float, Field(ge=1, le=1e6), NUMBER] = 600
    """A rank waits this many seconds for an [unresponsive rank](scale.md#when-a-job-fails) before it ends the job."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        """Reject mutually exclusive settings, offloading without ZeRO, and more mini-batches than prompts."""
        for first, second in EXCLUSIVE_PAIRS:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"set train.{first} or train.{second}, not both")
        if self.offload_optimizer and self.zero_stage == 0:
            raise ValueError("train.offload_optimizer needs train.zero_stage 1, 2 or 3")
        if self.mini_batches > self.prompts_per_step:
            raise ValueError(
                f"train.mini_batches ({self.mini_batches}) is above train.prompts_per_step ({self.prompts_per_step}); "
                "a mini-batch holds whole groups"
            )
        return self

    @property
    def updates_per_step(self) -> int:
        """The number of optimizer updates made from one batch of rollouts."""
        return self.mini_batches * self.ppo_epochs

    @property
    def token_budget(self) -> int:
        """How many tokens fit in a micro-batch: `max_tokens_per_micro_batch`, or a default for `auto` and None."""
        budget = self.max_tokens_per_micro_batch
        return budget if isinstance(budget, int) else DEFAULT_TOKEN_BUDGET


class LoggingSettings(Section):
    """Where metrics and samples are logged."""

    wandb: Literal["auto", "online", "offline", "disabled"] = "auto"
    """This sets the [W&B mode](outputs.md#wb): `auto`, `online`, `offline` or `disabled`."""
    tensorboard: bool = False
    """TensorBoard event files are written under the run folder."""
    project: Name | None = None
    """The run is logged to this W&B project. `null` uses `$WANDB_PROJECT`, or else `opsd`."""
    run_name: Name | None = None
    """The run has this name in W&B. `null` uses `$WANDB_NAME`, or else the run folder's name."""
    rollouts_every: Count = 10
    """Samples are written to `rollouts.jsonl` once in this many steps. Those in `samples/` start at this interval,
    which doubles as the run grows. `0` writes neither."""
    explained_prompts: Annotated[int, Field(ge=0, le=64), NUMBER] = 4
    """The [HTML report](report.md) and W&B's table show this many of a step's prompts, up to 64. `0` records none."""
