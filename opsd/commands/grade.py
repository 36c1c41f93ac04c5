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
    logging.basicConfig(format="warning: %(message)s")
    results, correct, scores = sys.stdout, 0, list[float]()
    with redirect_stdout(sys.stderr):  # a user's reward may print
        grader = Grader(config, needs_images=False)
        for example, replies in read_reply_file(file, config):
            with blame(example.origin):
                grader.require_gradable(example, check=True, rewards=True)
            grades = grader.grade(example, replies, 0, check=True, rewards=True)
            record: dict[str, Any] = {"id": example.id, "correct": grades.correct[0], "score": grades.scores[0]}
            if config.reward.lists_functions:
                record |= {"reward": grades.totals[0], "rewards": {key: of[0] for key, of in grades.rewards.items()}}
            record |= {"feedback": grades.feedback[0]} if grades.feedback else {}
            print(json.dumps(record, default=str), file=results, flush=True)
            correct += grades.correct[0]
            scores += grades.scores
    judge = f"the grader of each `{config.reward.column}`" if config.reward.column else config.data.answer_match
    summary = f"{correct} of {len(scores)} replies are right by {judge}."
    print(f"{summary} The mean score is {fmean(scores):.1%}.", file=sys.stderr)
