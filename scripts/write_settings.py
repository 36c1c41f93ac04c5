"""Writes docs/settings.md, and the tables of docs/switching.md, from opsd/config/: python -m scripts.write_settings"""

import ast
import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import get_origin

import yaml
from pydantic.fields import FieldInfo

from opsd.config.fields import Section
from opsd.config.keys import section_in
from opsd.config.other_trainers import TRAINERS, Counterpart, counterparts
from opsd.config.routes import Routing
from opsd.config.schema import Config

PAGE = Path(__file__).parents[1] / "docs/settings.md"
SWITCHING = PAGE.with_name("switching.md")
_MARK = "<!-- The rest is generated from opsd/config/other_trainers.yaml by `python -m scripts.write_settings`. -->\n"
_OPENING = """\
<!-- Generated from opsd/config/ by `python -m scripts.write_settings`. Edit the classes, and run that. -->

# Settings

`--config` takes a YAML file. A bare name that is not in the working directory is looked up among the recipes in
`configs/`. Any key can be overridden after it, with a YAML value:

```bash
opsd train --config opsd.yaml --train.steps 20 --student.freeze "[]" --student.lora null
```

Only `student.model` and `data.train` are required. An unknown key is refused, with a near valid one, or with our
name for [another trainer's](switching.md). Relative paths start at the working directory.
"""
_HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def reference() -> str:
    fields = Config.model_fields
    sections = {name: kind for name, field in fields.items() if (kind := section_in(field.annotation))}
    sections = {name: kind for name, kind in sections.items() if kind is fields[name].annotation}  # not lists of them
    parts = [_OPENING, _HEADER + "".join(_rows(Config, "", skipped=set(sections)))]
    for name, section in sections.items():
        introduction = [inspect.cleandoc(section.__doc__) + "\n"] if section.__doc__ else []
        parts += [f"## {name}\n", *introduction, _HEADER + "".join(_rows(section, f"{name}.", skipped=set()))]
    return "\n".join(parts)


def _rows(section: type[Section], prefix: str, skipped: set[str]) -> Iterator[str]:
    meanings, listed = _meanings(section), set()
    for name, field in section.model_fields.items():
        if name in skipped:
            continue
        yield f"| `{prefix}{name}` | {_default(field)} | {meanings[name]} |\n"
        # data.eval and eval.retain have data.train's keys, and a named teacher those of `teacher`.
        if (inner := section_in(field.annotation)) and inner not in listed and name not in ("teachers", "retain"):
            listed.add(inner)
            yield from _rows(inner, f"{prefix}{name}.{'NAME.' * (get_origin(field.annotation) is dict)}", skipped=set())


def _meanings(section: type[Section]) -> dict[str, str]:
    """The string under each field. pydantic can read these too, but would at every start."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(below.value).split())
        for field, below in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.default
    value = value.as_text if isinstance(value, Routing) else value
    return f"`{yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]}`"


def switching() -> str:
    parts = [SWITCHING.read_text(encoding="utf-8").partition(_MARK)[0] + _MARK]
    for topic, found in itertools.groupby(counterparts(), lambda each: each.topic):
        rows = [_counterpart_cells(each) for each in found]
        header = ["opsd", *TRAINERS, "Note"][-len(rows[0]) :]
        table = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
        parts += [f"## {topic}\n", table]
    return "\n".join(parts)


def _counterpart_cells(counterpart: Counterpart) -> list[str]:
    theirs = (", ".join(f"`{key}`" for key in keys) for keys in counterpart.theirs.values())
    ours = [f"`{counterpart.ours}`"] if counterpart.ours else []
    return [*ours, *(cell.replace("actor_rollout_ref", "~") for cell in theirs), counterpart.note]


if __name__ == "__main__":
    SWITCHING.write_text(switching(), encoding="utf-8")
    PAGE.write_text(reference(), encoding="utf-8")
