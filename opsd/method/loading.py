"""A run's method: its objectives, weights and contexts, loaded and tried, and the work that they need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from opsd.config import Config, TeacherSettings
from opsd.data import Source
from opsd.errors import UserError
from opsd.method.served_losses import require_servable
from opsd.method.trial import Trial, first_good_example
from opsd.models import PretrainedModel
from opsd.objectives import Term, load_terms
from opsd.plugins import REFERENCE, TEACHER, Plugin, Reading, role_of
from opsd.teacher import Context, TeacherViews


@dataclass(frozen=True)
class Method:
    terms: Mapping[str, Term]
    views: TeacherViews
    plugins: Sequence[Plugin]
    logprobs: frozenset[str]  # the models under which plug-ins read whole samples' log-probabilities
    needs_rewards: bool
    needs_correct: bool
    needs_references: bool  # whether rows' own replies are trained on


def load_method(config: Config, student: PretrainedModel, sources: Sequence[Source], device: torch.device) -> Method:
    terms, routing = load_terms(config), config.loss.routing
    own_terms = {name: term.function for name, term in terms.items() if isinstance(term.function, Plugin)}
    weights = list(dict.fromkeys(term.token_weights for term in terms.values() if term.token_weights))
    trial_on = partial(Trial, student=student, config=config, objectives=list(terms), device=device)

    reads: set[Reading] = set()
    if (own_terms or weights) and (example := first_good_example(sources)):
        trial = trial_on(example)
        terms |= {name: replace(terms[name], reads=trial.of_objective(terms[name])) for name in own_terms}
        reads = reads.union(*map(trial.of_token_weights, weights))
    reads = reads.union(*(term.reads for term in terms.values()))
    views = _teacher_views(config, {reading.role for reading in reads}, may_read_more=bool(own_terms))
    for role, context in views.after_sampling.items():
        if example := first_good_example(sources, role, views.without_row_contexts().add):
            reads |= trial_on(example).of_context(context, role)

    logprobs = frozenset(reading.role for reading in reads if reading.what == "logprobs")
    require_servable(terms, logprobs, views, config)
    kinds, reads_samples = {reading.what for reading in reads}, bool(own_terms or weights or views.after_sampling)
    if "advantage" in kinds and (problem := config.rollout.why_no_advantages):
        raise UserError(f"A plug-in that reads advantages {problem}.")
    # A plug-in may read rewards on some calls only, so those that the settings name are always there for it.
    needs_rewards = bool(
        kinds & {"reward", "advantage", "feedback"} or (reads_samples and config.reward.lists_functions)
    )
    return Method(
        terms=terms,
        views=views,
        plugins=[*own_terms.values(), *weights, *(context.plugin for context in views.contexts.values())],
        logprobs=logprobs,
        needs_rewards=needs_rewards,
        needs_correct=routing.depends_on_outcome or "correct" in kinds,
        needs_references="sft" in terms or config.loss.off_policy_share > 0,
    )


def _teacher_views(config: Config, read: set[str], may_read_more: bool) -> TeacherViews:
    """A user's objective may read a teacher for some tokens only, so each that the settings describe stands by."""
    column, known = config.data.teacher_column, config.all_teachers
    named = [role_of(name) for name in config.teachers]
    if may_read_more:
        read = read | ({TEACHER} if column else {*named, *([TEACHER] if config.teacher != TeacherSettings() else ())})
    choices = () if TEACHER not in read else (TEACHER, *named) if column else (TEACHER,)
    others = tuple(role for role in dict.fromkeys([*named, REFERENCE]) if role in read)
    teachers = {role: settings for role, settings in known.items() if role in (*choices, *others)}
    contexts = {role: Context.load(each.context, role, config) for role, each in teachers.items() if each.context}
    views = TeacherViews(teachers, contexts, choices, others, column)
    for role in views.after_sampling:
        if teachers[role].shuffle_privilege:
            raise UserError(f"{role}.shuffle_privilege cannot go with a context that reads the samples.")
    return views
