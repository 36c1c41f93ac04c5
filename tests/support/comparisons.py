"""Run folders with chosen verdicts, and the cells of the table that `opsd compare` prints."""

import re
from pathlib import Path
from statistics import fmean

import yaml

from tests.support.files import write_rows
from tests.support.parts import make_config


def write_run(folder, scores, settings=None, seed=0, sampled=False, **verdict):
    """Two steps. `scores` has each question's number and its last score. Before training, all are wrong."""
    (folder := Path(folder)).joinpath("verdicts").mkdir(parents=True)
    (folder / "final").mkdir()
    config = make_config({"output_dir": str(folder), "seed": seed} | (settings or {}))
    (folder / "config.yaml").write_text(yaml.safe_dump(config.resolved()))
    evaluations, scores = [], list(scores.items() if isinstance(scores, dict) else scores)
    for step in (0, 2):
        lines = [_verdict(int(number), float(step and score), sampled) | verdict for number, score in scores]
        write_rows(folder / f"verdicts/step-{step:06d}.jsonl", lines)
        metrics = {"step": step}
        for prefix, own in (("", lines), ("source/odd/", [each for each in lines if each["source"] == "odd"])):
            metrics |= {f"{prefix}eval/accuracy": fmean(each["score"] for each in own)} if own else {}
            metrics |= {f"{prefix}eval/mean@2": fmean(each["samples_score"] for each in own)} if sampled else {}
        evaluations.append(metrics)
    steps = [{"step": step, "loss": 1 / step, "completion/tokens": 1000, "time/step": 30} for step in (1, 2)]
    write_rows(folder / "metrics.jsonl", [evaluations[0], *steps, evaluations[1]])
    return folder


def _verdict(number, score, sampled):
    verdict = {"id": number, "text": f"Reply {score:g}", "correct": score == 1, "score": score, "key": f"k{number}"}
    verdict |= {"source": "odd" if number % 2 else "even", "question": f"Question {number}?", "answers": ["4"]}
    return (
        verdict
        | {"images": []}
        | ({"samples_correct": [score == 1, False], "samples_score": score / 2} if sampled else {})
    )


def cells_of(output):
    """A mapping for each row, by the header's titles."""
    lines = [re.split(r"(?<!\\)\|", line)[1:-1] for line in output.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]
