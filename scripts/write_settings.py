"""Generates docs/settings.md, and the tables of docs/switching.md, from opsd/config/.

Run it as `python -m scripts.write_settings`.
"""

import ast
import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path

import yaml
from pydantic.fields import FieldInfo

from opsd.config.fields import Section
from opsd.config.keys import nested_prefix, section_in
from opsd.config.other_trainers import TRAINERS, Counterpart, counterparts
from opsd.config.routes import Routing
from opsd.config.schema import Config

PAGE = Path(__file__).parents[1] / "docs/settings.md"
SWITCHING = PAGE.with_name("switching.md")
_MARK = "<!-- The rest is generated from opsd/config/other_trainers.yaml by `python -m scripts.write_settings`. -->\n"
_OPENING = """\
<!-- Generated from opsd/config/ by `python -m scripts.write_settings`. Edit the classes, and run that. -->

# Settings

This page lists every setting. Write them as nested keys in a YAML file, and pass it with `--config`. A bare file name
that is not in the working directory is looked up among the recipes in `configs/`. You can override any setting on the
command line, with its dotted key and a YAML value:

```bash
opsd train --config opsd.yaml --train.steps 20 --student.freeze "[]" --student.lora null
```

Only `student.model` and `data.train` are required. An unknown key is an error, and the message suggests a similar key,
or opsd's name for [another trainer's setting](switching.md). Relative paths start at the working directory. For a
setting that is `true` or `false`, the tables say what `true` does. An import path has the form `module:function`.
"""
_HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def reference() -> str:
    """Return the text of docs/settings.md: a table of the top-level settings, and then one for each section."""
    sections: dict[str, type[Section]] = {}
    for name, field in Config.model_fields.items():
        section = section_in(field.annotation)
        is_whole_section = section is field.annotation  # a list or mapping of sections has no table of its own
        if section and is_whole_section:
            sections[name] = section

    parts = [_OPENING, _HEADER + "".join(_table_rows(Config, "", skipped=set(sections)))]
    for name, section in sections.items():
        parts.append(f"## {name}\n")
        if section.__doc__:
            parts.append(inspect.cleandoc(section.__doc__) + "\n")
        parts.append(_HEADER + "".join(_table_rows(section, f"{name}.", skipped=set())))
    return "\n".join(parts)


def _table_rows(section: type[Section], prefix: str, skipped: set[str]) -> Iterator[str]:
    """Yield a Markdown table row for each setting of `section` that is not `skipped`, and for those nested in it."""
    descriptions = _field_descriptions(section)
    listed_subsections = set()
    for name, field in section.model_fields.items():
        if name in skipped:
            continue
        key = prefix + name
        yield f"| `{key}` | {_format_default(field)} | {descriptions[name]} |\n"

        # List shared keys once: data.eval and eval.retain have those of data.train, and `teachers` those of `teacher`.
        subsection = section_in(field.annotation)
        if subsection and subsection not in listed_subsections and name not in ("teachers", "retain"):
            listed_subsections.add(subsection)
            yield from _table_rows(subsection, nested_prefix(key, field), skipped=set())


def _field_descriptions(section: type[Section]) -> dict[str, str]:
    """Return the string under each field in the source of `section`, as one line, by the field's name.

    pydantic can collect these too, but would then parse the source every time that opsd starts.
    """
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    descriptions = {}
    for statement, next_statement in itertools.pairwise(definition.body):
        if isinstance(statement, ast.AnnAssign) and isinstance(next_statement, ast.Expr):
            text = ast.literal_eval(next_statement.value)
            descriptions[ast.unparse(statement.target)] = " ".join(text.split())
    return descriptions


def _format_default(field: FieldInfo) -> str:
    """Return a setting's default as inline YAML in backticks, or the word "required"."""
    if field.is_required():
        return "required"
    value = field.default
    if isinstance(value, Routing):
        value = value.as_text
    # Dump it inside a list and strip the brackets, since PyYAML ends a bare scalar with a line of dots.
    yaml_list = yaml.safe_dump([value], default_flow_style=True).strip()
    return f"`{yaml_list[1:-1]}`"


def switching() -> str:
    """Return the text of docs/switching.md: its written opening, and then a generated table for each topic."""
    opening, _, _ = SWITCHING.read_text(encoding="utf-8").partition(_MARK)
    parts = [opening + _MARK]
    for topic, entries in itertools.groupby(counterparts(), lambda counterpart: counterpart.topic):
        rows = [_counterpart_cells(counterpart) for counterpart in entries]
        column_count = len(rows[0])  # settings that opsd lacks have no first column
        header = ["opsd", *TRAINERS, "Note"][-column_count:]
        rule = ["---"] * len(header)
        table = "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])
        parts += [f"## {topic}\n", table]
    return "\n".join(parts)


def _counterpart_cells(counterpart: Counterpart) -> list[str]:
    """Return the table cells for one setting: opsd's key if there is one, each trainer's keys, and the note."""
    cells = [f"`{counterpart.opsd_key}`"] if counterpart.opsd_key else []
    for keys in counterpart.keys_by_trainer.values():
        cell = ", ".join(f"`{key}`" for key in keys)
        cells.append(cell.replace("actor_rollout_ref", "~"))
    cells.append(counterpart.note)
    return cells


if __name__ == "__main__":
    SWITCHING.write_text(switching(), encoding="utf-8")
    PAGE.write_text(reference(), encoding="utf-8")
