"""Counts how a published set's own solutions, and programs that do nothing, fare under `code`.

Run it from the checkout: python -m scripts.check_code_set FILE [--solutions N]

FILE is read as `data.train` is. A problem's solution is its `canonical_solution`, its `code`, or the first of its
`solutions`. Each exception is printed with its cause. docs/graders.md has the figures.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from opsd.config import load_config
from opsd.data import Source
from opsd.errors import UserError
from opsd.rewards import Grader
from opsd.types import Example, Replies

EMPTY_REPLIES = ["", "```python\npass\n```"]


def solutions_of(row: Mapping[str, Any]) -> list[str]:
    if "canonical_solution" in row:
        return [row["canonical_solution"]]
    if "code" in row:
        return [row["code"]]
    solutions = row.get("solutions") or []
    return json.loads(solutions) if isinstance(solutions, str) else solutions


def findings(grader: Grader, example: Example, most_solutions: int) -> Iterator[tuple[str, str]]:
    """Yield each count that a problem adds to, with the cause if that is an exception."""
    solutions = solutions_of(example.fields)[:most_solutions]
    texts = EMPTY_REPLIES + [f"```python\n{solution}\n```" for solution in solutions]
    grades = grader.grade(example, Replies(texts, [()] * len(texts)), 0, check=True, rewards=False)
    if any(grades.correct[: len(EMPTY_REPLIES)]):
        yield "problems that an empty program passes", "an empty program passes"
    else:
        yield "problems that an empty program fails", ""
    for place in range(len(EMPTY_REPLIES), len(texts)):
        if grades.correct[place]:
            yield "solutions that score 1", ""
        else:
            yield "solutions that score 0", grades.feedback[place]


def count(file: str, most_solutions: int = 1) -> Counter[str]:
    config = load_config(None, ["--data.train", file, "--data.answer_match", "code"], needs_run=False)
    source = Source(config.data.train[0], "FILE", config.data)
    grader = Grader(config)
    counts = Counter[str]()
    for index in range(len(source)):
        try:
            (example,) = source.examples(index)
            grader.require_gradable(example, check=True, rewards=False)
        except UserError as error:
            counts["bad rows"] += 1
            print(f"Row {index + 1} is bad: {error}")
            continue
        for name, cause in findings(grader, example, most_solutions):
            counts[name] += 1
            if cause:
                print(f"Row {index + 1}: {cause!r:.400}")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--solutions", type=int, default=1, help="how many of each problem's solutions to run")
    options = parser.parse_args()
    for name, number in sorted(count(options.file, options.solutions).items()):
        print(f"{number} {name}")


if __name__ == "__main__":
    main()
