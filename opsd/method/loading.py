"""The loading of a run's `Method`, which tries each plug-in to find out what the steps must compute for it."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from opsd.config import Config, TeacherSettings
from opsd.data import Source
from opsd.errors import UserError
from opsd.method.hidden_sizes import HiddenSizes
from opsd.method.module_trial import finalize_modules, modules_on_trial
from opsd.method.trial import PluginTrial, first_good_example
from opsd.models import PretrainedModel
from opsd.objectives import ObjectiveModules, Term, load_terms, obstacle_to_logprobs
from opsd.plugins import REFERENCE, TEACHER, Plugin, PluginInput, role_of
from opsd.rollout import sample_seed
from opsd.teacher import ContextPlugin, TeacherViews
from opsd.types import Example


@dataclass(frozen=True)
class Method:
    """What a run trains with, and what each step must compute for that.

    Attributes:
        terms: The terms of the loss, by the name of their objective.
        modules: The objectives that are `nn.Module`s.
        views: The rules for which teachers score each row, and what they are shown.
        plugins: The users' objectives, the token-weight functions and the teacher contexts.
        logprobs: The roles of the models under which plug-ins read whole samples' logprobs.
        needs_entropy: Whether plug-ins read the student's entropy at each token of whole samples.
        needs_rewards: Whether the reward functions must be called.
        needs_correct: Whether the replies must be checked against the gold answers.
        needs_demonstrations: Whether the replies that the rows provide are trained on.
        seed: The run's seed.
    """

    terms: Mapping[str, Term]
    modules: ObjectiveModules
    views: TeacherViews
    plugins: Sequence[Plugin]
    logprobs: frozenset[str]
    needs_entropy: bool
    needs_rewards: bool
    needs_correct: bool
    needs_demonstrations: bool
    seed: int

    def seed_plugins(self, step: int, stage: str, number: int = 0) -> None:
        """Seed the global generators of Python, NumPy and torch before plug-ins are called, if the run has any.

        A plug-in that draws random numbers then gets the same ones after a resume. `stage` and `number` distinguish the
        calls within one step.
        """
        if not self.plugins:
            return
        seed = sample_seed(self.seed, step, stage, number, 0) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)


def load_method(
    config: Config,
    student: PretrainedModel,
    sources: Sequence[Source],
    device: torch.device,
    open_teacher: Callable[[str], PretrainedModel],
) -> Method:
    """Load a run's objectives, token weights and teacher contexts, and find out what each step must compute for them.

    Each plug-in is called on made-up samples of a real row, to see what it uses. No model weights are loaded.

    Args:
        config: The run's settings.
        student: The student, for its tokenizer and the size of its LM head.
        sources: The training data, from which the trial takes its row.
        device: The device on which the loss runs.
        open_teacher: Opens a teacher by role. It is called only if an objective uses that teacher's hidden states.
    """
    hidden_sizes = HiddenSizes(student, open_teacher, config)
    with _seeded_for_modules(config.seed, device):
        modules = ObjectiveModules()
        terms = load_terms(config, modules)
        make_trial = partial(
            PluginTrial,
            student=student,
            config=config,
            objectives=list(terms),
            device=device,
            hidden_size=hidden_sizes.look_up,
        )

        # The objectives and the token weights decide which teachers the run uses, and so which contexts it has.
        terms, used_inputs = _try_loss_plugins(terms, modules, sources, device, make_trial)
        has_user_objectives = any(term.is_plugin for term in terms.values())
        used_roles = {plugin_input.role for plugin_input in used_inputs}
        views = _teacher_views(config, used_roles, may_read_more=has_user_objectives)
        for role, context in views.after_sampling.items():
            example = first_good_example(sources, role, views.without_row_contexts().add)
            if example:
                used_inputs |= make_trial(example).try_context(context, role)

        return _build_method(config, terms, modules, views, used_inputs)


@contextmanager
def _seeded_for_modules(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch inside this context, so that the run's seed decides the objective modules' initial weights.

    The generators' earlier states are restored afterwards.
    """
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        module_seed = sample_seed(seed, 0, "modules", 0, 0) % 2**32
        torch.default_generator.manual_seed(module_seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(module_seed)
        yield


def _try_loss_plugins(
    terms: Mapping[str, Term],
    modules: ObjectiveModules,
    sources: Sequence[Source],
    device: torch.device,
    make_trial: Callable[[Example], PluginTrial],
) -> tuple[dict[str, Term], set[PluginInput]]:
    """Call the users' objectives and the token-weight functions on made-up samples, to see what they use.

    Returns:
        The terms, with `reads` filled in for the users' objectives; and everything that any objective or token-weight
        function uses.
    """
    tried_terms = dict(terms)
    used_inputs: set[PluginInput] = set()
    plugin_names = [name for name, term in terms.items() if term.is_plugin]
    weight_plugins = _weight_plugins(terms)

    example = first_good_example(sources) if plugin_names or weight_plugins else None
    if example:
        trial = make_trial(example)
        with modules_on_trial(modules, device):
            for name in plugin_names:
                tried_terms[name] = trial.try_objective(terms[name])
            for plugin in weight_plugins:
                used_inputs |= trial.try_token_weights(plugin)
        finalize_modules(modules, device)

    for term in tried_terms.values():
        used_inputs |= term.reads
    return tried_terms, used_inputs


def _weight_plugins(terms: Mapping[str, Term]) -> list[Plugin]:
    """Return the terms' token-weight functions, each once."""
    return list(dict.fromkeys(term.token_weights for term in terms.values() if term.token_weights))


def _build_method(
    config: Config,
    terms: Mapping[str, Term],
    modules: ObjectiveModules,
    views: TeacherViews,
    used_inputs: set[PluginInput],
) -> Method:
    """Derive what a step must compute from `used_inputs`, the values that the objectives and plug-ins use.

    Raises:
        UserError: If they use something that these settings cannot provide.
    """
    logprob_roles = frozenset(plugin_input.role for plugin_input in used_inputs if plugin_input.what == "logprobs")
    require_servable(terms, logprob_roles, views, config)
    used_kinds = {plugin_input.what for plugin_input in used_inputs}
    if "advantage" in used_kinds and config.rollout.why_no_advantages:
        raise UserError(f"A plug-in that reads advantages {config.rollout.why_no_advantages}.")

    objective_plugins = [term.function for term in terms.values() if isinstance(term.function, Plugin)]
    weight_plugins = _weight_plugins(terms)
    context_plugins = [context.plugin for context in views.contexts.values()]

    # A plug-in may use rewards on some calls only, so any reward functions that the settings list are always called.
    uses_rewards = bool(used_kinds & {"reward", "advantage", "feedback"})
    may_use_rewards = bool(objective_plugins or weight_plugins or views.after_sampling)
    trains_on_demonstrations = any(term.trains_on_demonstration for term in terms.values())
    return Method(
        terms=terms,
        modules=modules,
        views=views,
        plugins=[*objective_plugins, *weight_plugins, *context_plugins],
        logprobs=logprob_roles,
        needs_entropy="entropy" in used_kinds,
        needs_rewards=uses_rewards or (may_use_rewards and bool(config.reward.lists_functions)),
        needs_correct=config.loss.routing.depends_on_outcome or "correct" in used_kinds,
        needs_demonstrations=trains_on_demonstrations or config.loss.off_policy_share > 0,
        seed=config.seed,
    )


def require_servable(
    terms: Mapping[str, Term], logprob_roles: Collection[str], views: TeacherViews, config: Config
) -> None:
    """Raise a `UserError` if the loss needs more from a served teacher than a few logprobs at temperature 1.

    Args:
        terms: The terms of the loss.
        logprob_roles: The roles of the models under which plug-ins read the sampled tokens' logprobs.
        views: The teachers that the run uses.
        config: The run's settings.
    """
    for role, settings in views.teachers.items():
        if not settings.url:
            continue
        # A teacher that can be a row's primary one is also used through the alias `TEACHER`.
        aliases = {role, TEACHER} if role in views.choices else {role}
        for name, term in terms.items():
            if any(PluginInput("hidden states", alias) in term.reads for alias in aliases):
                raise UserError(
                    f"The objective {name} reads the hidden states of {role}, but {role}.url gives only a few "
                    f"log-probabilities for each token. Remove {role}.url, and set {role}.placement to sharded."
                )

        obstacles = [term.served_obstacle for term in terms.values() if term.teachers & aliases]
        if aliases.intersection(logprob_roles):
            obstacles.append(obstacle_to_logprobs(config))
        for obstacle in obstacles:
            if obstacle:
                raise UserError(
                    f"{role}.url gives a few log-probabilities for each token, but {obstacle.cause} needs the whole "
                    f"vocabulary. {obstacle.remedy}, or remove {role}.url and set {role}.placement to sharded."
                )


def primary_teacher_views(config: Config) -> TeacherViews:
    """Return the rules that show each row to its primary teacher and no other, whatever the run's objectives use."""
    return _teacher_views(config, {TEACHER}, may_read_more=False)


def _teacher_views(config: Config, used_roles: set[str], may_read_more: bool) -> TeacherViews:
    """Choose the teachers that rows are shown to, and load their contexts.

    Args:
        config: The run's settings.
        used_roles: The roles of the models that the objectives and plug-ins are known to use.
        may_read_more: Whether any objective is a user's. It may use a teacher for some tokens only, which its
            trial can miss, so every teacher that the settings configure is then included.
    """
    column = config.data.teacher_column
    named_roles = [role_of(name) for name in config.teachers]
    if may_read_more:
        if not column:  # with a column, the named teachers are included below, as primary ones
            used_roles = used_roles | set(named_roles)
        if column or config.teacher != TeacherSettings():
            used_roles = used_roles | {TEACHER}

    primary_roles: tuple[str, ...] = ()
    if TEACHER in used_roles:
        primary_roles = (TEACHER, *named_roles) if column else (TEACHER,)
    other_roles = tuple(role for role in dict.fromkeys([*named_roles, REFERENCE]) if role in used_roles)

    teachers = {}
    contexts = {}
    for role, settings in config.all_teachers.items():
        if role in primary_roles or role in other_roles:
            teachers[role] = settings
            if settings.context:
                contexts[role] = ContextPlugin.load(settings.context, role, config)

    views = TeacherViews(teachers, contexts, primary_roles, other_roles, column)
    for role in views.after_sampling:
        if teachers[role].shuffle_privilege:
            raise UserError(f"{role}.shuffle_privilege cannot go with a context that reads the samples.")
    return views
