"""Makes a run's terms from its settings, and loads the plug-ins that they name."""

from dataclasses import replace

from opsd.config import Config, ObjectiveSettings, PluginSettings
from opsd.objectives.built_in import built_in_terms
from opsd.objectives.frozen_plugins import require_frozen
from opsd.objectives.terms import ServedObstacle, Term
from opsd.objectives.token_weights import position_decay
from opsd.plugins import Plugin, load_plugin


def load_terms(config: Config) -> dict[str, Term]:
    """Return a term for each objective, by its name in the routing. What a plug-in reads is left for its trial."""
    loss = config.loss
    built_in = built_in_terms(config)
    loaded_weights: list[tuple[PluginSettings, Plugin]] = []

    def weights_plugin(settings: PluginSettings, setting: str) -> Plugin:
        """Objectives with the same weights share one plug-in, which is then called once."""
        for known_settings, plugin in loaded_weights:
            if known_settings == settings:
                return plugin
        objects = {**config.objects, "position_decay": position_decay}
        plugin = load_plugin("token weights function", settings.name, settings.arguments, setting, objects)
        require_frozen(plugin)
        loaded_weights.append((settings, plugin))
        return plugin

    terms = {}
    for name in dict.fromkeys([*loss.routing.objectives, *config.routing_at(1).objectives]):
        settings = loss.objectives.get(name, ObjectiveSettings())
        term = built_in.get(name) or _users_term(name, settings, config)
        # A first phase of SFT is plain SFT, and takes nothing from the method that follows it.
        shared = loss if name in loss.routing.objectives else ObjectiveSettings()
        token_weights = None
        if settings.token_weights:
            token_weights = weights_plugin(settings.token_weights, f"loss.objectives.{name}.token_weights")
        elif shared.token_weights:
            token_weights = weights_plugin(shared.token_weights, "loss.token_weights")
        reduction = settings.reduction or shared.reduction or "token_mean"
        terms[name] = replace(term, token_weights=token_weights, reduction=reduction)
    return terms


def _users_term(name: str, settings: ObjectiveSettings, config: Config) -> Term:
    setting = f"loss.objectives.{name}" if name in config.loss.objectives else "loss.routing"
    plugin = load_plugin("objective", settings.name or name, settings.arguments, setting, config.objects)
    require_frozen(plugin)
    obstacle = ServedObstacle(
        f"the objective {name}, which reads its logits,", "Read each sample's `teacher_logprobs` instead"
    )
    return Term(plugin, served_obstacle=obstacle)
