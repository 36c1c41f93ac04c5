"""The training process's side of the `math` check, which has a worker process compare the final answers."""

import importlib.util
import logging
import re
import threading
from collections.abc import Sequence

from opsd.errors import UserError
from opsd.rewards.answers import marked_answer, marked_result
from opsd.rewards.helper_process import HelperProcess
from opsd.rewards.words import WORD

log = logging.getLogger(__name__)

# A comparison's work is bounded by counts, not by time. This limit is only a backstop for what SymPy evaluates while it
# parses.
CPU_SECONDS = 30.0


class MathChecker:
    """A checker of math answers, which compares them in a worker process so that a slow one can be killed.

    The worker starts on first use, and again after it is killed. Threads may share a checker.
    """

    def __init__(self) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise UserError("The math grader needs a package that is not installed: pip install math-verify")
        self._worker: HelperProcess | None = None
        self._lock = threading.Lock()

    def is_correct(self, reply: str, answers: Sequence[str], origin: str) -> bool:
        """Return whether a reply's final answer equals one of the gold answers. `origin` names the row in warnings."""
        reply_result = marked_result(reply)
        if not reply_result:
            return False
        # A gold answer that is a sentence matches as a whole, as well as by its last formula.
        gold_spellings = [_normalized_text(marked_answer(answer)) for answer in answers]
        if _normalized_text(marked_answer(reply)) in gold_spellings:
            return True
        return any(self._are_equal(marked_result(answer), reply_result, origin) for answer in answers)

    def _are_equal(self, gold: str, reply: str, origin: str) -> bool:
        """Return whether two marked answers are equal. If the worker gives up, warn and count them as different."""
        if _normalized_text(gold) == _normalized_text(reply):  # saves starting the worker
            return True
        verdict = self._ask_worker(gold, reply)
        if verdict is None:
            log.warning(f"{origin}: math gave up on {_normalized_text(reply)!r:.80}, so it counts as wrong.")
        return bool(verdict)

    def _ask_worker(self, gold: str, reply: str) -> bool | None:
        """Return whether the worker finds two marked answers equal, or None if it was killed, as at its time limit."""
        with self._lock:
            worker = self._worker
            # The worker is put back only once it has answered. If this call is interrupted, the next one must not
            # receive this one's verdict.
            self._worker = None
            if not (worker and worker.is_running):
                worker = HelperProcess("math_worker.py")
                if not worker.receive():
                    raise UserError("math-verify could not start; its own message is above")
            worker.send([CPU_SECONDS, gold, reply])
            verdict: bool | None = worker.receive()
            if verdict is not None:
                self._worker = worker
            return verdict


def _normalized_text(marked: str) -> str:
    """Normalise a marked answer for comparison as text, by removing its word marks and insignificant spaces.

    Case is kept only in a formula, where `R` is not `r`.
    """
    unmarked = WORD.sub(r" \1 ", marked)
    text = " ".join(unmarked.split()).removesuffix(".")
    text = re.sub(r"(?<![\w,]) | (?!\w)", "", text)  # spaces beside symbols, except the one in `1, 200`
    is_formula = re.search(r"[\d\\+*/^=]", text)
    if is_formula:
        return text
    return re.sub(r"^\((\w)\)$", r"\1", text).casefold()  # `(B)` is `b`
