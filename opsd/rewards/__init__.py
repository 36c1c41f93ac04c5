"""Grading of replies, by the built-in answer checks and by users' reward functions.

Start at `Grader` in `grader.py`, which picks the functions for a row and runs them. This package imports no torch.

- Finding the answer in a reply: `answers.py`, helped by `statements.py` and `endings.py`.
- Parsing an answer: `numerals.py` for numbers, `words.py` to separate words from formulas, and `labels.py` for units.
- The built-in checks: `matching.py` (`exact`, `relaxed`), `choices.py`, `clicks.py`, `actions.py` (`react`),
  `benchmarks.py` (`chartqa`, `anls`, `vqa`), `mathematics/` and `code/`.
- Users' functions: `custom.py`, with `time_limit.py` for their timeout and `event_loop.py` for async ones.
- Helper processes: `helper_process.py` starts the scripts `math_worker.py` and `watchdog.py`.
"""

from opsd.rewards.grader import Grader
