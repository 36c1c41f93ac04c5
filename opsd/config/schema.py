"""`Config`, the root of a run's settings, with the checks that involve more than one section.

docs/settings.md is generated from the sections' classes and the strings under their fields.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from opsd.config.data import DataSettings
from opsd.config.fields import BUILTIN_REWARDS, NUMBER, Name, PluginSettings, Section, as_list, plugin_among
from opsd.config.loss import LossSettings
from opsd.config.methods import MAX_RETRY_PAUSE, RewardCase, RewardSettings, RolloutSettings
from opsd.config.models import StudentSettings, TeacherSettings, span_problems
from opsd.config.objects import replace_objects_with_names
from opsd.config.routes import DEMONSTRATION_OBJECTIVE, Routing
from opsd.config.secrets import hide_url_credentials
from opsd.config.training import DEFAULT_STEPS, EvalSettings, LoggingSettings, TrainSettings
from opsd.plugins import INITIAL_STUDENT, REFERENCE, STUDENT, TEACHER, role_of

# The initial student as a teacher: it has the student's first weights, and gets the student's prompt.
_INITIAL_STUDENT_SETTINGS = TeacherSettings.model_validate({"context": "student"})


def _fill_empty_sections(sections: Any) -> Any:
    """Replace each `None` in a mapping of sections with `{}`, since YAML parses a name with no keys as null."""
    if not isinstance(sections, dict):
        return sections
    return {name: {} if section is None else section for name, section in sections.items()}


class Config(Section):
    """The validated settings of a run, as an immutable pydantic model.

    It has the same keys as the YAML file, and each section can be given as a dictionary. Only `student.model` and
    `data.train` are required. Where a setting takes an import path or a data file, you can pass the function, class,
    callback, dataset or list of rows itself. The settings reference describes every key.

    Pass a `Config` to `opsd.train` or `opsd.evaluate`. Its settings are attributes, such as `config.train.steps`.

    Attributes:
        output_dir: The folder that the run writes to, and resumes from.
        seed: The seed of the data order, the samples and LoRA's initial weights.
        student: The model to train.
        teacher: The model to learn from, and its privileged context. By default it is the initial student.
        teachers: Additional teachers, by name.
        data: The training and held-out rows, and how they become prompts.
        rollout: How completions and episodes are sampled.
        loss: The objectives, and the divergence from the teacher.
        reward: How replies are graded.
        eval: How held-out rows are evaluated.
        train: The run's length, optimizer, parallelism and checkpoints.
        logging: W&B, TensorBoard and the logged samples.
        callbacks: The callbacks to call during the run.

    Raises:
        pydantic.ValidationError: If a key is unknown, a value is invalid, or two settings conflict.

    Example:
        >>> config = opsd.Config(
        ...     student={"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        ...     teacher={"model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
        ...     data={"train": "prompts.jsonl"},
        ...     train={"steps": 20},
        ... )
        >>> config.train.steps
        20
    """

    output_dir: Name = "runs/example"
    """The run writes its [outputs](outputs.md) to this folder. A run that is already there is
    [resumed](resuming.md#stop-and-resume)."""
    seed: Annotated[int, Field(ge=0, lt=2**63), NUMBER] = 0
    """This seeds the data order, the samples, LoRA's initial weights and the built-in charts."""
    student: StudentSettings
    teacher: TeacherSettings = TeacherSettings()
    teachers: Annotated[dict[Name, TeacherSettings], BeforeValidator(_fill_empty_sections)] = Field(default={})
    """This maps names to [additional teachers](methods.md#use-several-teachers), each with the keys of `teacher`."""
    data: DataSettings
    rollout: RolloutSettings = RolloutSettings()
    loss: LossSettings = LossSettings()
    reward: RewardSettings = RewardSettings()
    eval: EvalSettings = EvalSettings()
    train: TrainSettings = TrainSettings()
    logging: LoggingSettings = LoggingSettings()
    callbacks: Annotated[tuple[Annotated[PluginSettings, plugin_among()], ...], BeforeValidator(as_list)] = ()
    """These [callbacks](plugins.md#run-code-between-steps) are called during the run. Each is an import path, or a
    mapping of the two keys below."""

    _objects: dict[str, Any] = PrivateAttr(default={})

    @model_validator(mode="wrap")
    @classmethod
    def _name_objects(cls, value: Any, validate: Callable[[Any], Self], info: ValidationInfo) -> Self:
        """Validate the settings with names in place of Python objects, and keep the objects on the new config.

        Objects that were named earlier come from `value` if it is a `Config`, or else from the validation context.
        """
        earlier_objects = value.objects if isinstance(value, Config) else info.context
        objects = dict(earlier_objects or {})
        config = validate(replace_objects_with_names(value, objects))
        config._objects = objects
        return config

    @field_validator("output_dir")
    @classmethod
    def _expand_home(cls, folder: str) -> str:
        """Expand a leading `~` in the output folder to the user's home directory."""
        return str(Path(folder).expanduser())

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        """Raise a `ValueError` with the first conflict between the sections, if there is one."""
        if problem := next(self._problems(), None):
            raise ValueError(problem)
        return self

    def _problems(self) -> Iterator[str]:
        """Yield an error message for each conflict between settings of different sections."""
        data = self.data
        for role, teacher in self.all_teachers.items():
            if teacher.resolution == "student" and not data.image_token_budgets:
                yield f"{role}.resolution has no effect without data.image_token_budgets"
            shared_urls = set(teacher.url) & set(self.rollout.url)
            if self.rollout.engine == "vllm" and shared_urls:
                url = hide_url_credentials(min(shared_urls))
                yield f"{role}.url and rollout.url both name {url}, but sampling replaces that server's weights"
        yield from self._quantization_problems()
        yield from span_problems(self.all_teachers, self.rollout.has_episodes)
        if data.teacher_column and not self.teachers:
            yield "data.teacher_column chooses among `teachers`, and there are none"

        if self.loss.routing.needs_advantages and self.rollout.why_no_advantages:
            yield f"loss.routing {self.rollout.why_no_advantages}"
        yield from self._reward_problems("reward", self.default_reward_case)
        for value, case in self.reward.cases.items():
            yield from self._reward_problems(f"reward.cases.{value}", case)

        has_held_out_rows = bool(data.eval or data.eval_fraction)
        if self.train.patience and not (has_held_out_rows and self.train.eval_every):
            yield "train.patience needs held-out rows, and a train.eval_every above 0"

    def _quantization_problems(self) -> Iterator[str]:
        """Yield an error message for each model whose `quantization` conflicts with another setting."""
        student = self.student
        if student.quantization:
            conflict = self.why_not_quantized(STUDENT)
            if conflict:
                yield f"student.quantization is {student.quantization}, but {conflict}"

        for role, teacher in self.all_teachers.items():
            if teacher.quantization is None:
                continue
            cause = f"{role}.quantization is {teacher.quantization}"
            if conflict := self.why_not_quantized(role):
                yield f"{cause}, but {conflict}"
            if teacher.update_rate and teacher.quantization != student.quantization:
                yield f"{cause}, but a {role}.model of {teacher.model} has the student's format"

    def _reward_problems(self, section: str, case: RewardCase) -> Iterator[str]:
        """Yield an error message for each misconfigured reward function of `case`, whose dotted key is `section`."""
        function_names = [function.name for function in case.functions]
        if len(set(function_names)) < len(function_names):
            duplicate = max(function_names, key=function_names.count)
            yield f"{section}.functions lists {duplicate} twice"
        for function in case.functions:
            if function.arguments is not None and function.name in BUILTIN_REWARDS:
                yield f"{section}.functions: {function.name} takes no arguments"

        used_names = (*function_names, case.answer_match)
        if "format" in used_names and self.reward.format is None:
            yield "the format reward needs reward.format, a regular expression"
        if "click" in used_names and self.reward.click_scale is None:
            yield (
                "the click reward needs reward.click_scale: 1 for SeeClick, 1000 for Qwen2-VL and InternVL, "
                "resized for Qwen2.5-VL, or pixels"
            )

    def why_not_quantized(self, role: str) -> str | None:
        """Return the reason why these settings rule out quantizing a model, or `None` if they allow it.

        `role` names the model: `student`, `teacher` or `teachers.NAME`. The reason is the end of an error message.
        """
        if role == STUDENT:
            if self.train.zero_stage == 3:
                return "train.zero_stage 3 cannot partition quantized weights. Use stage 2"
            if self.rollout.engine == "vllm":
                return "the server of rollout.engine vllm would not sample from that model. Use the native engine"
            return None
        teacher = self.all_teachers[role]
        if teacher.url:
            return f"the server at {role}.url holds the weights, in the format that it was started with"
        if teacher.placement == "sharded":
            return f"{role}.placement sharded cannot partition quantized weights. Use colocate, span or {role}.offload"
        return None

    @property
    def default_reward_case(self) -> RewardCase:
        """The answer check and reward functions for the rows that no entry of `reward.cases` covers."""
        return RewardCase(answer_match=self.data.answer_match, functions=self.reward.functions)

    @property
    def objects(self) -> Mapping[str, Any]:
        """The Python objects that were passed as settings, by the names that replace them in the settings."""
        return self._objects

    @property
    def all_teachers(self) -> dict[str, TeacherSettings]:
        """The settings of every teacher that a run can use, by role: `teacher` or `teachers.NAME`.

        Two roles always exist, and are the initial student unless the settings define them: `teachers.reference`, and
        `teachers.initial_student`, which `eval/drift` uses when the reference is another model.
        """
        teachers = {TEACHER: self.teacher}
        for name, teacher in self.teachers.items():
            teachers[role_of(name)] = teacher
        for role in (REFERENCE, INITIAL_STUDENT):
            teachers.setdefault(role, _INITIAL_STUDENT_SETTINGS)
        return teachers

    @property
    def eval_rollout(self) -> RolloutSettings:
        """The sampling settings for held-out rows: `rollout` with the overrides in `eval`, and no minimum length."""
        sampling_keys = {"max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty"}
        overrides = self.eval.model_dump(include=sampling_keys, exclude_none=True)
        # An `eval.top_k` of 0 means no limit, which `rollout` spells as None.
        overrides = {key: value or None for key, value in overrides.items()}
        return self.rollout.model_copy(update=overrides | {"min_new_tokens": 0})

    @property
    def longest_wait(self) -> float:
        """The most seconds that a rank can spend on one request to a vLLM server, with retries, or 0 if it has none."""
        clients: list[RolloutSettings | TeacherSettings] = []
        if self.rollout.engine == "vllm":
            clients.append(self.rollout)
        clients += [teacher for teacher in self.all_teachers.values() if teacher.url]
        waits = [(client.retries + 1) * (client.timeout + MAX_RETRY_PAUSE) for client in clients]
        return max(waits, default=0)

    @property
    def clips_ratio(self) -> bool:
        """Whether policy-gradient objectives apply PPO's clipping to the importance ratio.

        With one update a step the ratio is always 1, and `loss.ratio_cap` replaces the clipping.
        """
        return self.train.updates_per_step > 1 and self.loss.ratio_cap is None

    def reuses_prefill(self, *, student_keeps_prefill: bool = True, teacher_is_student: bool = False) -> bool:
        """Return whether a step's first micro-batch reuses the activations of the prefill that sampling ran.

        That saves one forward pass over its prompts. The arguments are facts that only the loaded models and rows can
        supply. With their defaults, the settings alone decide.

        Args:
            student_keeps_prefill: Whether the student's backbone is able to keep a prefill for training.
            teacher_is_student: Whether a teacher has the same weights and prompts as the student.
        """
        if not self.train.reuse_prompt_pass or not student_keeps_prefill:
            return False
        if self.rollout.engine == "vllm":
            return False
        # ZeRO-3 frees the weights that the prefill's backward pass needs, and the first of several updates changes
        # them.
        if self.train.zero_stage == 3 or self.train.updates_per_step > 1:
            return False
        # One rank of a sequence-parallel group samples its episodes, so the prefill is not split as training's is.
        if self.rollout.has_episodes and self.train.sequence_parallel_size > 1:
            return False
        # A teacher that is the student must give a loss of exactly zero, or Adam magnifies the rounding errors into
        # real updates. A separate forward pass over the prompts would round differently from the teacher's single one.
        return not teacher_is_student

    def routing_at(self, step: int) -> Routing:
        """Return the routing for `step`, counted from 1: `sft` during `train.sft_steps`, and then `loss.routing`."""
        if step <= self.train.sft_steps:
            return Routing.model_validate(DEMONSTRATION_OBJECTIVE)
        return self.loss.routing

    def with_objective(self, name: str) -> Self:
        """Return a copy whose only objective is the built-in objective `name`.

        A command that trains nothing uses this to load only the models and rows that this objective needs. The other
        loss settings return to their defaults, except `temperature` and `chunk_tokens`.
        """
        carried_over = self.loss.model_dump(include={"temperature", "chunk_tokens"})
        loss = LossSettings.model_validate({"routing": name, **carried_over})
        train = self.train.model_copy(update={"sft_steps": 0})
        return self.model_copy(update={"loss": loss, "train": train})

    def resolved(self) -> dict[str, Any]:
        """Return every setting, including the defaults, as nested JSON data that loads as a config again.

        Defaults that depend on the device stay `None`.
        """
        settings = self.model_dump(mode="json")
        if self.train.steps is None and self.train.epochs is None:
            settings["train"]["steps"] = DEFAULT_STEPS
        return settings
