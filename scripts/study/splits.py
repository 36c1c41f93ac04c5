"""Divides a folder of ChartQA by chart, into training, tuning and held-out questions."""

import hashlib
import json
from pathlib import Path

from opsd.errors import UserError, as_user_error

Row = dict[str, str]


def charts_in(folder: Path) -> list[list[Row]]:
    """Each chart's questions, in the order of its file's hash: a shuffle that no name or path can change."""
    charts: dict[str, list[Row]] = {}
    for path in sorted(path for pictures in folder.resolve().rglob("png") for path in pictures.parent.glob("*.json")):
        with as_user_error(f"Cannot read {path} as ChartQA's questions", OSError, ValueError, TypeError):
            for number, given in enumerate(json.loads(path.read_bytes()), 1):
                # Checked now, since the held-out rows are first read after hours of training.
                for key in ("imgname", "query", "label"):
                    if key not in given or given[key] is None or not str(given[key]).strip():
                        raise ValueError(f"question {number} has no `{key}`.")
                image = path.parent / "png" / given["imgname"]
                row = {"question": given["query"], "image": str(image), "answer": given["label"]}
                charts.setdefault(hashlib.sha256(image.read_bytes()).hexdigest(), []).append(row)
    if not charts:
        raise UserError(f"{folder} holds no ChartQA: there is no JSON file of questions beside a folder named png.")
    return [sorted(charts[key], key=lambda row: (row["question"], str(row["answer"]))) for key in sorted(charts)]


def divide(charts: list[list[Row]], sizes: dict[str, int]) -> dict[str, list[Row]]:
    """Each set in turn takes whole charts until it has its number of questions."""
    remaining, sets = iter(charts), {name: list[Row]() for name in sizes}
    for name, rows in sets.items():
        while len(rows) < sizes[name]:
            if (chart := next(remaining, None)) is None:
                raise UserError(
                    f"The study needs {sum(sizes.values())} questions in whole charts, and the folder's "
                    f"{sum(map(len, charts))} run out in the set `{name}`."
                )
            rows += chart
    return sets
