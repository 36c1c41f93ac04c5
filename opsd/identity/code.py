"""The parts of an identity that come from the user's code: plug-in files, and objects from Python."""

import sys

from opsd.config import Config
from opsd.identity.parts import Kind, Part
from opsd.plugins import fingerprint, imported_sources, object_contents


def plugin_parts(kind: str, name: str, file_fingerprint: str, config: Config) -> list[Part]:
    """Describe a loaded plug-in: a file and the user's files that it imports, or an object as it is at this moment."""
    label = f"{kind} {name}"
    answer_checks = {config.data.answer_match, *(case.answer_match for case in config.reward.cases.values())}
    decides_scores = kind in ("tool", "environment") or (kind == "reward" and name in answer_checks)

    def part(key: str, digest: str, change: str) -> Part:
        return Part(key, digest, Kind.CODE, f"the {label} {change}", decides_scores)

    if name not in config.objects:
        parts = [part(label, file_fingerprint, "has changed")]
        for module, digest in imported_sources(name).items():
            is_named = name.startswith((f"{module}:", f"{module}."))
            change = "has changed" if is_named else f"imports {module}, which has changed"
            parts.append(part(f"{label} imports {module}", digest, change))
        return parts

    contents = object_contents(config.objects[name])
    parts = [part(label, fingerprint(config.objects[name], is_object=True), "has changed")]
    # The source is read from a file that may have been edited since. The bytecode is what runs, but only a Python of
    # the same version compiles to the same bytes.
    parts.append(part(f"{label} {sys.implementation.cache_tag}", contents.bytecode, "has changed"))
    if kind != "callback":  # what a callback holds is its state, which checkpoints keep
        for variable, digest in contents.values.items():
            parts.append(part(f"{label} reads {variable}", digest, f"reads {variable}, which has changed"))
    return parts
