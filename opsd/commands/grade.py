"""`opsd grade`: tries a grader on a file of replies. It loads no model."""

import json
import logging
import sys
from contextlib import redirect_stdout
from statistics import fmean
from typing import Any

from opsd.config import Config
from opsd.data import read_reply_file
from opsd.errors import blame
from opsd.rewards import Grader


def grade(config: Config, file: str) -> None:
    """Grade each reply in `file`. Print one JSON line for each on stdout, and a summary on stderr."""
    logging.basicConfig(format="warning: %(message)s")
    stdout = sys.stdout
    correct_count = 0
    scores: list[float] = []
    with redirect_stdout(sys.stderr):  # a user's reward may print
        grader = Grader(config, needs_images=False)
        for example, replies in read_reply_file(file, config):
            with blame(example.origin):
                grader.require_gradable(example, check=True, rewards=True)
            grades = grader.grade(example, replies, 0, check=True, rewards=True)

            record: dict[str, Any] = {"id": example.id, "correct": grades.correct[0], "score": grades.scores[0]}
            if config.reward.lists_functions:
                record["reward"] = grades.totals[0]
                record["rewards"] = {name: values[0] for name, values in grades.rewards.items()}
            if grades.feedback:
                record["feedback"] = grades.feedback[0]
            print(json.dumps(record, default=str), file=stdout, flush=True)
            correct_count += grades.correct[0]
            scores += grades.scores

    judge = f"the grader of each `{config.reward.column}`" if config.reward.column else config.data.answer_match
    summary = f"{correct_count} of {len(scores)} replies are right by {judge}."
    print(f"{summary} The mean score is {fmean(scores):.1%}.", file=sys.stderr)
