"""`math`: whether a reply's final answer equals the gold answer, by math-verify."""

import importlib.util
import logging
import re
import threading
from collections.abc import Sequence

from opsd.errors import UserError
from opsd.rewards.answers import extract, final_answer, is_prose, without_unit
from opsd.rewards.helper_process import HelperProcess
from opsd.rewards.matching import is_correct, number_of
from opsd.rewards.numerals import respell

log = logging.getLogger(__name__)

CPU_SECONDS = 5.0  # for one comparison; also math-verify's own limit
_DELIMITED = re.compile(r"\$[^$\d][^$]*+\$|\$\d[^$ ]*+\$|\\[(\[]")


class MathChecker:
    def __init__(self) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise UserError("The math grader needs a package that is not installed: pip install math-verify")
        self._worker: HelperProcess | None = None
        self._lock = threading.Lock()

    def is_correct(self, reply: str, answers: Sequence[str], origin: str) -> bool:
        given = _result_of(reply)
        return bool(given) and any(self._equal(given, _result_of(answer), origin) for answer in answers)

    def _equal(self, reply: str, answer: str, origin: str) -> bool:
        if is_correct(reply, [answer], relaxed=False):
            return True
        given, expected = number_of(reply), number_of(answer)
        # math-verify rounds to six places, at which all small numbers are equal.
        far_apart = given and expected and abs(given.value - expected.value) * 1000 > abs(expected.value)
        if far_apart and "%" not in reply + answer:
            return False
        equal = self._ask(_as_latex(answer), _as_latex(reply))
        if equal is None:
            log.warning(f"{origin}: math gave up on {reply!r:.80} after {CPU_SECONDS:g} s, so it counts as wrong.")
        return bool(equal)

    def _ask(self, answer: str, reply: str) -> bool | None:
        with self._lock:
            worker, self._worker = self._worker, None  # if interrupted, it would answer the wrong question
            if not (worker and worker.is_running):
                worker = HelperProcess("math_worker.py")
                if not worker.receive():
                    raise UserError("math-verify could not start; its own message is above")
            worker.send([CPU_SECONDS, answer, reply])
            equal: bool | None = worker.receive()
            self._worker = None if equal is None else worker
            return equal


def _result_of(solution: str) -> str:
    """If prose marks no result, math-verify gets all of it where it has LaTeX, and otherwise its last number."""
    result = final_answer(solution).strip()
    if not is_prose(result) or _DELIMITED.search(result):
        return result
    return without_unit(result) if "\\boxed" in solution else extract(result, "last_number") or result


def _as_latex(result: str) -> str:
    if is_prose(result) and _DELIMITED.search(result):
        return result
    formula = respell(result).strip(" *.").replace("°", r"^\circ").replace("%", r"\%")
    return "$\\boxed{" + re.sub(r"\$|(?<!\\)\\[()\[\]]", "", formula).replace("\n", " ") + "}$"
