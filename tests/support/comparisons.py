"""Run folders with chosen verdicts, and the cells of the table that `opsd compare` prints."""

import re
from pathlib import Path
from statistics import fmean

import yaml

from tests.support.files import read_rows, write_rows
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


def write_unanswered_run(folder, replies, settings=None, seed=0, drift=None, scores=None, **verdict):
    """Write a run of two steps. `replies` has each prompt's last divergence and its tokens. Before training, all are 1.

    Only the prompts whose numbers are in `scores` have answers.
    """
    folder = write_run(folder, {}, settings, seed)
    replies = list(replies)
    scores = scores or {}
    history = read_rows(folder / "metrics.jsonl")
    for metrics in (history[0], history[-1]):
        step = metrics["step"]
        lines = []
        for number, (divergence, tokens) in enumerate(replies):
            line = _verdict(number, float(step and scores.get(number, 0)), False)
            if number not in scores:
                line = {key: value for key, value in line.items() if key not in ("correct", "score")} | {"answers": []}
            lines.append(line | {"divergence": divergence if step else 1.0, "tokens": tokens} | verdict)
        write_rows(folder / f"verdicts/step-{step:06d}.jsonl", lines)
        if lines:
            weights = [line["tokens"] for line in lines]
            metrics["eval/divergence"] = fmean([line["divergence"] for line in lines], weights)
        if scores:
            metrics["eval/accuracy"] = fmean(line["score"] for line in lines if "score" in line)
        if drift is not None:
            metrics["eval/drift"] = drift if step else 0.0
    write_rows(folder / "metrics.jsonl", history)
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
