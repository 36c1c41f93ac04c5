"""Writes the ChartQA release (Masry et al. 2022, github.com/vis-nlp/ChartQA) as native rows."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

INSTRUCTION = "Answer with a single word or number."


def rows_of(split: Path) -> Iterator[dict[str, Any]]:
    for file in sorted(split.glob(f"{split.name}_*.json")):
        for number, question in enumerate(json.loads(file.read_bytes())):
            row = {
                "id": f"{file.stem}-{number}",
                "prompt": f"{question['query']}\n{INSTRUCTION}",
                "images": [str(split / "png" / question["imgname"])],
                "answer": question["label"],
            }
            table = (split / "tables" / question["imgname"]).with_suffix(".csv")
            yield row | {"table": table.read_text(encoding="utf-8").strip()} if table.is_file() else row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="the folder that holds train/, val/ and test/")
    parser.add_argument("output", type=Path, help="the folder for train.jsonl, val.jsonl and test.jsonl")
    arguments = parser.parse_args()
    splits = {name: list(rows_of(arguments.release.resolve() / name)) for name in ("train", "val", "test")}
    if not any(splits.values()):
        parser.error(f"{arguments.release} has no file such as train/train_human.json")
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        if rows:
            (arguments.output / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{name}: {len(rows)} rows")


if __name__ == "__main__":
    main()
