"""The parts of a run's identity that come from the user's code: plug-in files, and Python objects."""

import sys

from opsd.config import Config
from opsd.identity.parts import InputKind, InputPart
from opsd.plugins import fingerprint, imported_sources, object_contents


def plugin_parts(kind: str, name: str, file_fingerprint: str, config: Config) -> list[InputPart]:
    """Return the parts of a run's identity that change when a loaded plug-in does.

    For an import path, they cover its file and the user's files that it imports. For a Python object, they cover its
    source, its bytecode, and the current values of the variables that it uses.

    Args:
        kind: The kind of plug-in, such as "objective" or "reward".
        name: Its import path, or its key in `config.objects`.
        file_fingerprint: The digest of its file, which is used only for an import path.
        config: The run's settings.
    """
    label = f"{kind} {name}"
    answer_checks = {case.answer_match for case in config.reward.cases.values()} | {config.data.answer_match}
    decides_scores = kind in ("tool", "environment") or (kind == "reward" and name in answer_checks)

    def code_part(key: str, digest: str, change: str) -> InputPart:
        return InputPart(key, digest, InputKind.CODE, f"the {label} {change}", decides_scores)

    if name not in config.objects:
        parts = [code_part(label, file_fingerprint, "has changed")]
        for module, digest in imported_sources(name).items():
            is_plugin_module = name.startswith((f"{module}:", f"{module}."))
            change = "has changed" if is_plugin_module else f"imports {module}, which has changed"
            parts.append(code_part(f"{label} imports {module}", digest, change))
        return parts

    contents = object_contents(config.objects[name])
    parts = [code_part(label, fingerprint(config.objects[name], is_object=True), "has changed")]
    # The source is read from a file that may have been edited since. The bytecode is what runs, but only a Python of
    # the same version compiles to the same bytes.
    parts.append(code_part(f"{label} {sys.implementation.cache_tag}", contents.bytecode, "has changed"))
    if kind != "callback":  # a callback's values are its state, which checkpoints keep
        for variable, digest in contents.values.items():
            parts.append(code_part(f"{label} reads {variable}", digest, f"reads {variable}, which has changed"))
    return parts
