"""Rendering of the HTML pages from their Jinja templates.

Text from users and models reaches a page only through Jinja's escaping, or as JSON that the script shows as text.
"""

from pathlib import Path
from typing import Any

import jinja2

from opsd.atomic_io import replace_text
from opsd.episode_records import episode_as_text
from opsd.errors import UserError
from opsd.reporting.page import curves, gain_and_drift
from opsd.reporting.shortening import shortened

_FOLDER = Path(__file__).parent


def write_page(output: Path, page: str, **values: Any) -> None:
    """Render the template `<page>.jinja` with `values`, and write it to `output` atomically.

    `page` is the page's default file name, such as `report.html`. A failure to write raises a `UserError`.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters |= {
        "share": "{:.1%}".format,
        "nats": "{:.3g}".format,
        "visible": _make_visible,
        "shortened": shortened,
        "verdict": _format_score,
        "episode_as_text": episode_as_text,
    }
    environment.globals |= {"frame": curves, "gain_frame": gain_and_drift}  # for the charts' dimensions
    environment.globals["style"] = (_FOLDER / "report.css").read_text(encoding="utf-8")
    try:
        if output.is_dir():
            raise UserError(f"{output} is a folder. Name a file, such as {output / page}.")
        template = environment.get_template(f"{page}.jinja")
        replace_text(output, template.render(values))
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Name another file with --output.") from None


def _format_score(score: float) -> str:
    """Format a score as "wrong" or "right", or as a percentage if it is partial credit."""
    return {0.0: "wrong", 1.0: "right"}.get(score, f"{score:.0%}")


def _make_visible(token: str) -> str:
    """Make a token's text visible, by showing each space as `␣` and each unprintable character as its escape."""
    characters = []
    for character in token:
        if character == " ":
            characters.append("␣")
        elif character.isprintable():
            characters.append(character)
        else:
            characters.append(ascii(character)[1:-1])  # without the quotes
    return "".join(characters)
