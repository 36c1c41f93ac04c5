"""Fills in a page. Users' and models' text reaches it through Jinja's escaping, or as JSON that the script shows."""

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
    """`page` is the file's usual name, which its template has too."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"share": "{:.1%}".format, "visible": _visible, "shortened": shortened, "verdict": _verdict}
    environment.filters["nats"] = "{:.3g}".format
    environment.filters["episode_as_text"] = episode_as_text
    environment.globals |= {"frame": curves, "gain_frame": gain_and_drift}
    environment.globals["style"] = (_FOLDER / "report.css").read_text(encoding="utf-8")
    try:
        if output.is_dir():
            raise UserError(f"{output} is a folder. Name a file, such as {output / page}.")
        replace_text(output, environment.get_template(f"{page}.jinja").render(values))
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Name another file with --output.") from None


def _verdict(score: float) -> str:
    return {0.0: "wrong", 1.0: "right"}.get(score, f"{score:.0%}")


def _visible(token: str) -> str:
    return "".join("␣" if each == " " else each if each.isprintable() else ascii(each)[1:-1] for each in token)
