"""Whether replies are right, and what reward they earn."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from opsd.config import BUILTIN_REWARDS, ENVIRONMENT_REWARD, Config, DataSettings, RewardCase
from opsd.errors import UserError, blame, nearest_hint
from opsd.rewards.actions import gold_actions, makes_gold_calls
from opsd.rewards.answers import extract, final_answer, gold_answer_in, without_unit
from opsd.rewards.benchmarks import anls, chartqa, vqa
from opsd.rewards.choices import choice_in, lone_letter, options_named
from opsd.rewards.clicks import is_inside, point_in, target_of
from opsd.rewards.code import CodeChecker, read_tests
from opsd.rewards.custom import CustomReward, Score
from opsd.rewards.event_loop import CoroutineRunner
from opsd.rewards.matching import is_correct
from opsd.rewards.mathematics import MathChecker
from opsd.rewards.missing_answer import MissingAnswer
from opsd.rewards.time_limit import TimeLimit
from opsd.types import Example, Grades, Replies

_BENCHMARKS = {"chartqa": chartqa, "anls": anls, "vqa": vqa}
_ANSWERS = ("answer", "ground_truth")


@dataclass(frozen=True)
class _Case:
    """The functions that grade one kind of row."""

    check: str
    weights: dict[str, float]
    custom: dict[str, CustomReward]
    lists_functions: bool  # if not, its one reward is the answer check

    @classmethod
    def load(
        cls, case: RewardCase, section: str | None, limit: TimeLimit, config: Config, run_async: CoroutineRunner | None
    ) -> Self:
        """Load the user's functions among a case's. `section` is where the case is set, or None for the default."""
        # For each function's name: the setting that names it, and its arguments.
        named: dict[str, tuple[str, Any]] = {case.answer_match: (f"{section or 'data'}.answer_match", None)}
        for function in case.functions:
            named[function.name] = (f"{section or 'reward'}.functions", function.arguments)
        custom = {
            name: CustomReward(name, arguments, setting, limit, config.objects, run_async)
            for name, (setting, arguments) in named.items()
            if name not in BUILTIN_REWARDS
        }
        weights = {function.name: function.weight for function in case.functions}
        return cls(case.answer_match, weights or {case.answer_match: 1.0}, custom, bool(weights))

    def with_environment(self, decides_what_is_right: bool) -> Self:
        """Return the case of a row whose environment has a reward. As in TRL, that adds to the listed functions."""
        listed = self.weights if self.lists_functions else {}
        check = ENVIRONMENT_REWARD if decides_what_is_right else self.check
        return replace(self, check=check, weights={ENVIRONMENT_REWARD: 1.0} | listed)

    def names(self, check: bool, rewards: bool) -> list[str]:
        """Return the functions that must run to give the answer check, the rewards, or both."""
        names = list(self.weights) if rewards else []
        if check and self.check not in names:
            names.append(self.check)
        return names


class Grader:
    def __init__(
        self,
        config: Config,
        *,
        needs_images: bool = True,
        has_environment_reward: Callable[[Example], bool] | None = None,
        run_async: CoroutineRunner | None = None,
    ) -> None:
        """Without `needs_images`, a `bbox` that has no image and no scale of its own is on the replies' scale."""
        self._has_environment_reward = has_environment_reward or (lambda _: False)
        self._has_own_check = config.data.answer_match != DataSettings.model_fields["answer_match"].default
        self._settings = config.reward
        self._needs_images = needs_images
        limit = TimeLimit(config.reward.timeout)
        self._default = _Case.load(config.default_reward_case, None, limit, config, run_async)
        self._cases = {
            value.casefold(): _Case.load(case, f"reward.cases.{value}", limit, config, run_async)
            for value, case in config.reward.cases.items()
        }
        self._all = [self._default, *self._cases.values()]
        used = {name for case in self._all for name in case.names(check=True, rewards=True)}
        self._math = MathChecker() if "math" in used else None
        self._code = CodeChecker(config.reward.already_sandboxed) if "code" in used else None

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each of the user's own functions, by name."""
        return {name: reward.fingerprint for case in self._all for name, reward in case.custom.items()}

    def missing_answer(self, example: Example) -> str | None:
        """Say what the answer check would need, if the row has no answer. One that is malformed is an error."""
        try:
            self.require_gradable(example, check=True, rewards=False)
        except MissingAnswer as error:
            return str(error)
        return None

    def require_gradable(self, example: Example, check: bool, rewards: bool) -> None:
        """Raise if the row lacks what the answer check or the rewards need."""
        case = self._case_of(example) if check or rewards else self._default
        for name in case.names(check, rewards):
            if name == ENVIRONMENT_REWARD:
                if not self._has_environment_reward(example):
                    raise UserError(f"the reward `{name}` needs a rollout.environment that has a get_reward method")
            elif name == "code":
                read_tests(example.fields)
            elif name == "click":
                any_size = (1, 1) if example.student.images or not self._needs_images else None
                target_of(example, self._settings, any_size, self._needs_images)
            elif name in case.custom or name == "format":
                continue
            elif not example.answers and any(isinstance(example.fields.get(key), dict) for key in _ANSWERS):
                raise UserError(f"`answer` is a mapping, which only a reward of your own can read, and not {name}")
            elif not example.answers:
                raise MissingAnswer(f"the row needs an `answer`, to be scored by {name}")
            elif name == "react":
                gold_actions(example)
            elif name == "choice" and None in self._letters(example):
                raise UserError(f"`answer` should be a choice's letter, and is {example.answers[0]!r:.80}")

    def grade(self, example: Example, replies: Replies, step: int, check: bool, rewards: bool) -> Grades:
        """Grade a row's replies. `check` asks whether each one is right, and `rewards` asks for its rewards."""
        with blame(example.origin):
            case = self._case_of(example) if check or rewards else self._default
            given = {name: self._score(name, case, example, replies, step) for name in case.names(check, rewards)}
        earned = {name: [score.value for score in given[name]] for name in case.weights if rewards}
        totals = [
            sum(case.weights[name] * (values[sample] or 0) for name, values in earned.items())
            for sample in range(len(replies.texts) if rewards else 0)
        ]
        checked = [score.value for score in given.get(case.check, ())]
        correct = [(value or 0) >= 1 for value in checked]
        scores = [float(value or 0) for value in (checked if case.check in _BENCHMARKS else correct)]
        feedback = [_joined_feedback(of_sample) for of_sample in zip(*given.values(), strict=True)]
        return Grades(correct, earned, totals, scores, feedback if any(feedback) else [])

    def _case_of(self, example: Example) -> _Case:
        case = self._stated_case(example)
        if not self._has_environment_reward(example):
            return case
        return case.with_environment(decides_what_is_right=case is self._default and not self._has_own_check)

    def _stated_case(self, example: Example) -> _Case:
        column = self._settings.column
        if not column:
            return self._default
        value = example.fields.get(column)
        if value is None:
            raise UserError(
                f"the row has no `{column}`, which reward.column reads.{nearest_hint(column, example.fields)}"
            )
        return self._cases.get(str(value).strip().casefold(), self._default)

    def _score(self, name: str, case: _Case, example: Example, replies: Replies, step: int) -> list[Score]:
        if name in case.custom:
            return case.custom[name](example, replies, step)
        if name == ENVIRONMENT_REWARD:
            return [Score(episode.reward) for episode in replies.episodes]
        if name == "code":
            assert self._code
            texts = [extract(text, self._settings.extract) or "" for text in replies.texts]
            return self._code.run_tests(texts, read_tests(example.fields))
        return [Score(float(value)) for value in self._built_in(name, example, replies)]

    def _built_in(self, name: str, example: Example, replies: Replies) -> list[float]:
        texts = replies.texts
        settings = self._settings
        if name == "format":
            return [bool(re.fullmatch(settings.format or "", text.strip(), re.DOTALL)) for text in texts]
        if name == "click":
            target = target_of(example, settings, replies.image_size, self._needs_images)
            return [is_inside(point_in(extract(text, settings.extract) or ""), target) for text in texts]
        # After a prefill such as `The answer is`, the answer is the model's own words; after `\boxed{`, it is all.
        begun = "" if "<think>" in example.student.prefill else example.student.prefill
        scores = {
            text: max(self._compare(name, reading, example) for reading in {text, text.removeprefix(begun)})
            for text in set(texts)
        }
        return [scores[text] for text in texts]

    def _compare(self, name: str, text: str, example: Example) -> float:
        rule = self._settings.extract
        answers = example.answers
        options = example.options
        reply = extract(text, rule) or ""
        if name == "react":
            return makes_gold_calls(reply, example)
        if name in _BENCHMARKS:
            gold_answers = self._gold_answers(answers)
            if rule == "last_number":  # a published metric reads only the digits
                reply = without_unit(reply)
                gold_answers = [without_unit(answer) for answer in gold_answers]
            return _BENCHMARKS[name](reply, gold_answers)
        if options:
            if named := options_named(final_answer(reply) if name == "math" else reply, options):
                return answers[0] in named
            answers = answers[1:]  # the letter was not given, and is no formula
        if name == "choice":
            texts = [] if options else [answer for answer in answers if not lone_letter(answer)]
            return choice_in(reply, options) in self._letters(example) or is_correct(reply, texts, relaxed=False)
        if rule == "last_number" and is_correct(extract(text, None) or "", answers, relaxed=False):
            return True  # even if the answer is no number
        if name == "math" and self._math:
            if rule == "boxed":  # math finds the box itself, and any that stand beside it
                return bool(reply) and self._math.is_correct(extract(text, None) or "", answers, example.origin)
            return self._math.is_correct(reply, self._gold_answers(answers), example.origin)
        return is_correct(reply, [*self._gold_answers(answers), *answers], relaxed=name == "relaxed")

    def _gold_answers(self, answers: Sequence[str]) -> list[str]:
        return [gold_answer_in(answer, self._settings.extract) for answer in answers]

    def _letters(self, example: Example) -> set[str | None]:
        """Return the letters of the right choices.

        Beside a lone letter, another answer is its option's text, even if it reads like `E. coli`.
        """
        if example.options:
            return {lone_letter(example.answers[0])}
        gold_answers = self._gold_answers(example.answers)
        return set(map(lone_letter, gold_answers)) - {None} or set(map(choice_in, gold_answers))


def _joined_feedback(scores: Sequence[Score]) -> str:
    return "\n".join(score.feedback for score in scores if score.feedback)
