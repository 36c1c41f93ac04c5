"""The construction of a run's loss terms from its settings, which loads any plug-ins that they name."""

import inspect
from dataclasses import replace

from opsd.config import Config, ObjectiveSettings, PluginSettings
from opsd.objectives.built_in import built_in_terms
from opsd.objectives.frozen_plugins import require_no_stray_parameter
from opsd.objectives.modules import ObjectiveModule, ObjectiveModules, underlying_module
from opsd.objectives.terms import ServedObstacle, Term
from opsd.objectives.token_weights import position_decay
from opsd.plugins import Plugin, import_plugin, load_plugin


def load_terms(config: Config, modules: ObjectiveModules | None = None) -> dict[str, Term]:
    """Return a `Term` for each objective that the run trains with, by its name in `loss.routing`.

    The terms of users' objectives do not yet say what they read. A trial call in `opsd.method` fills that in.

    Args:
        config: The run's settings.
        modules: The collection to which the objectives that are `nn.Module`s are added.
    """
    modules = modules or ObjectiveModules()
    loss = config.loss
    built_in = built_in_terms(config)
    weight_plugins: list[tuple[PluginSettings, Plugin]] = []

    def load_weights(settings: PluginSettings, setting: str) -> Plugin:
        """Load a token-weight function. Objectives with equal settings share one plug-in, which a step calls once."""
        for loaded_settings, plugin in weight_plugins:
            if loaded_settings == settings:
                return plugin
        objects = {**config.objects, "position_decay": position_decay}
        plugin = load_plugin("token weights function", settings.name, settings.arguments, setting, objects)
        weight_plugins.append((settings, plugin))
        return plugin

    # The routing of step 1 differs from `loss.routing` if the run begins with a phase of SFT.
    names = dict.fromkeys([*loss.routing.objectives, *config.routing_at(1).objectives])
    terms = {}
    for name in names:
        settings = loss.objectives.get(name, ObjectiveSettings())
        term = built_in[name] if name in built_in else _load_user_term(name, settings, config, modules)

        # An objective inherits the weights and reduction of `loss`, except in that first phase, which is plain SFT.
        defaults = loss if name in loss.routing.objectives else ObjectiveSettings()
        token_weights = None
        if settings.token_weights:
            token_weights = load_weights(settings.token_weights, f"loss.objectives.{name}.token_weights")
        elif defaults.token_weights:
            token_weights = load_weights(defaults.token_weights, "loss.token_weights")
        reduction = settings.reduction or defaults.reduction or "token_mean"
        terms[name] = replace(term, token_weights=token_weights, reduction=reduction)

    trained_parameters = set(modules.parameters)
    for term in terms.values():
        for function in (term.function, term.token_weights):
            if isinstance(function, Plugin):
                require_no_stray_parameter(function, trained_parameters)
    return terms


def _load_user_term(name: str, settings: ObjectiveSettings, config: Config, modules: ObjectiveModules) -> Term:
    """Load a user's objective as a `Term`, and register it in `modules` if it is an `nn.Module` or a method of one."""
    setting = f"loss.objectives.{name}" if name in config.loss.objectives else "loss.routing"
    plugin = load_plugin("objective", settings.name or name, settings.arguments, setting, config.objects)

    module = underlying_module(plugin.target)
    if module is not None:
        # The settings name either a class, which opsd instantiates, or an instance that the user made.
        is_instance = not inspect.isclass(import_plugin(plugin.name, setting, config.objects))
        is_passed_in = plugin.name in config.objects
        modules.by_objective[name] = ObjectiveModule(
            plugin, module, is_given=is_instance and is_passed_in, is_imported=is_instance and not is_passed_in
        )

    obstacle = ServedObstacle(
        cause=f"the objective {name}, which reads its logits,", remedy="Read each sample's `teacher_logprobs` instead"
    )
    return Term(plugin, served_obstacle=obstacle, modules=modules)
