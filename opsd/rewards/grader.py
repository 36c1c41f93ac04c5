"""The grader, which decides whether replies are correct and what reward they earn.

A row has one answer check (`data.answer_match`), which decides whether a reply is correct, and weighted reward
functions (`reward.functions`), which give its reward. `reward.cases` sets both differently for some rows.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from opsd.config import BUILTIN_REWARDS, ENVIRONMENT_REWARD, Config, DataSettings, RewardCase
from opsd.errors import UserError, blame, did_you_mean
from opsd.rewards.actions import gold_actions, makes_gold_calls
from opsd.rewards.answers import extract, extract_gold_answer, final_answer, without_unit
from opsd.rewards.benchmarks import anls, chartqa, vqa
from opsd.rewards.choices import find_choice, lone_letter, options_named
from opsd.rewards.clicks import find_click, is_inside, target_box
from opsd.rewards.code import CodeChecker, read_tests
from opsd.rewards.custom import CustomReward, Score
from opsd.rewards.event_loop import CoroutineRunner
from opsd.rewards.matching import is_correct
from opsd.rewards.mathematics import MathChecker
from opsd.rewards.missing_answer import MissingAnswer
from opsd.rewards.time_limit import TimeLimit
from opsd.types import Example, Grades, Replies

_BENCHMARKS = {"chartqa": chartqa, "anls": anls, "vqa": vqa}
_ANSWER_COLUMNS = ("answer", "ground_truth")


@dataclass(frozen=True)
class _Case:
    """The answer check and the reward functions for one kind of row.

    Attributes:
        check: The name of the function that decides whether a reply is correct.
        weights: The weight of each reward function, by name.
        custom: The user's functions among these, by name. All other names are built in.
        lists_functions: Whether the config lists reward functions. If not, the answer check is the only reward.
    """

    check: str
    weights: dict[str, float]
    custom: dict[str, CustomReward]
    lists_functions: bool

    @classmethod
    def load(
        cls, case: RewardCase, section: str | None, limit: TimeLimit, config: Config, run_async: CoroutineRunner | None
    ) -> Self:
        """Build a case from its settings, and import the user's functions that it names.

        `section` is the case's place in the config, for error messages, or None for the default case.
        """
        check_section = section or "data"
        functions_section = section or "reward"
        # For each function's name: the setting that names it, and its arguments.
        sources: dict[str, tuple[str, Any]] = {case.answer_match: (f"{check_section}.answer_match", None)}
        for function in case.functions:
            sources[function.name] = (f"{functions_section}.functions", function.arguments)

        custom = {}
        for name, (setting, arguments) in sources.items():
            if name not in BUILTIN_REWARDS:
                custom[name] = CustomReward(name, arguments, setting, limit, config.objects, run_async)

        weights = {function.name: function.weight for function in case.functions}
        return cls(
            check=case.answer_match,
            weights=weights or {case.answer_match: 1.0},
            custom=custom,
            lists_functions=bool(weights),
        )

    def with_environment(self, replaces_check: bool) -> Self:
        """Return this case with the environment's reward added to the listed functions, as in TRL.

        With `replaces_check`, that reward also decides whether a reply is correct.
        """
        listed_weights = self.weights if self.lists_functions else {}
        check = ENVIRONMENT_REWARD if replaces_check else self.check
        return replace(self, check=check, weights={ENVIRONMENT_REWARD: 1.0} | listed_weights)

    def function_names(self, check: bool, rewards: bool) -> list[str]:
        """Return the names of the functions to run for the answer check (`check`), the rewards (`rewards`), or both."""
        names = list(self.weights) if rewards else []
        if check and self.check not in names:
            names.append(self.check)
        return names


class Grader:
    """The grader of a run's replies, which applies each row's answer check and reward functions."""

    def __init__(
        self,
        config: Config,
        *,
        needs_images: bool = True,
        has_environment_reward: Callable[[Example], bool] | None = None,
        run_async: CoroutineRunner | None = None,
    ) -> None:
        """Load the functions that the config names, and set up the math and code checkers if it uses them.

        Args:
            config: The run's settings.
            needs_images: If false, a `bbox` with no image and no scale of its own is taken to be on the replies' scale.
            has_environment_reward: Returns whether a row's environment gives a reward. By default none does.
            run_async: What runs the coroutines of async reward functions. The default is `run_coroutine`.
        """
        self._has_environment_reward = has_environment_reward or (lambda _: False)
        self._has_configured_check = config.data.answer_match != DataSettings.model_fields["answer_match"].default
        self._settings = config.reward
        self._needs_images = needs_images
        limit = TimeLimit(config.reward.timeout)
        self._default_case = _Case.load(config.default_reward_case, None, limit, config, run_async)
        self._cases = {
            value.casefold(): _Case.load(case, f"reward.cases.{value}", limit, config, run_async)
            for value, case in config.reward.cases.items()
        }
        self._all_cases = [self._default_case, *self._cases.values()]

        used_names = {name for case in self._all_cases for name in case.function_names(check=True, rewards=True)}
        self._math = MathChecker() if "math" in used_names else None
        self._code = CodeChecker(config.reward.already_sandboxed) if "code" in used_names else None

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each of the user's functions, by name, with which a resumed run detects a change."""
        return {name: reward.fingerprint for case in self._all_cases for name, reward in case.custom.items()}

    def missing_answer(self, example: Example) -> str | None:
        """Return a message about what the answer check needs if a row has no gold answer, and None if it has one.

        A gold answer that is present but malformed raises a `UserError`.
        """
        try:
            self.require_gradable(example, check=True, rewards=False)
        except MissingAnswer as error:
            return str(error)
        return None

    def require_gradable(self, example: Example, check: bool, rewards: bool) -> None:
        """Raise a `UserError` if a row lacks what its answer check (`check`) or its rewards (`rewards`) need.

        The error is a `MissingAnswer` if the row has no gold answer at all.
        """
        case = self._case_of(example) if check or rewards else self._default_case
        for name in case.function_names(check, rewards):
            # `read_tests` and `target_box` are called only for the errors that they raise.
            if name == ENVIRONMENT_REWARD:
                if not self._has_environment_reward(example):
                    raise UserError(f"the reward `{name}` needs a rollout.environment that has a get_reward method")
            elif name == "code":
                read_tests(example.fields)
            elif name == "click":
                placeholder_size = (1, 1) if example.student.images or not self._needs_images else None
                target_box(example, self._settings, placeholder_size, self._needs_images)
            elif name not in case.custom and name != "format":
                self._require_gold_answer(name, example)

    def grade(self, example: Example, replies: Replies, step: int, check: bool, rewards: bool) -> Grades:
        """Grade the replies to one row.

        Args:
            example: The row.
            replies: The replies to its prompt.
            step: The training step, from which users' functions get `trainer_state.global_step`.
            check: Whether to run the answer check, which decides whether each reply is correct.
            rewards: Whether to run the reward functions.

        Returns:
            The grades, with one entry per reply in each list. The lists of functions that did not run are empty.
        """
        with blame(example.origin):
            case = self._case_of(example) if check or rewards else self._default_case
            results = {
                name: self._score(name, case, example, replies, step) for name in case.function_names(check, rewards)
            }

        reward_values = {}
        totals = []
        if rewards:
            for name in case.weights:
                reward_values[name] = [score.value for score in results[name]]
            for index in range(len(replies.texts)):
                totals.append(sum(case.weights[name] * (values[index] or 0) for name, values in reward_values.items()))

        check_values = [score.value for score in results.get(case.check, ())]
        correct = [(value or 0) >= 1 for value in check_values]
        if case.check in _BENCHMARKS:  # only these give partial credit
            scores = [float(value or 0) for value in check_values]
        else:
            scores = [float(is_right) for is_right in correct]

        feedback = [_joined_feedback(reply_scores) for reply_scores in zip(*results.values(), strict=True)]
        return Grades(correct, reward_values, totals, scores, feedback if any(feedback) else [])

    def _require_gold_answer(self, name: str, example: Example) -> None:
        """Raise a `UserError` unless a row has a gold answer in the form that the built-in check `name` expects."""
        if not example.answers:
            if any(isinstance(example.fields.get(column), dict) for column in _ANSWER_COLUMNS):
                raise UserError(f"`answer` is a mapping, which only a reward of your own can read, and not {name}")
            raise MissingAnswer(f"the row needs an `answer`, to be scored by {name}")
        if name == "react":
            gold_actions(example)
        elif name == "choice" and None in self._gold_letters(example):
            raise UserError(f"`answer` should be a choice's letter, and is {example.answers[0]!r:.80}")

    def _case_of(self, example: Example) -> _Case:
        """Return the functions that grade a row: its configured case, plus its environment's reward if there is one."""
        case = self._configured_case(example)
        if not self._has_environment_reward(example):
            return case
        # The environment also decides what is correct, unless the user has chosen an answer check.
        return case.with_environment(replaces_check=case is self._default_case and not self._has_configured_check)

    def _configured_case(self, example: Example) -> _Case:
        """Return the entry of `reward.cases` that the row's value in `reward.column` selects, or else the default."""
        column = self._settings.column
        if not column:
            return self._default_case
        value = example.fields.get(column)
        if value is None:
            raise UserError(
                f"the row has no `{column}`, which reward.column reads.{did_you_mean(column, example.fields)}"
            )
        return self._cases.get(str(value).strip().casefold(), self._default_case)

    def _score(self, name: str, case: _Case, example: Example, replies: Replies, step: int) -> list[Score]:
        """Score each reply with the one function called `name`, be it the user's, the environment's or built in."""
        if name in case.custom:
            return case.custom[name](example, replies, step)
        if name == ENVIRONMENT_REWARD:
            return [Score(episode.reward) for episode in replies.episodes]
        if name == "code":
            assert self._code
            texts = [extract(text, self._settings.extract) or "" for text in replies.texts]
            return self._code.run_tests(texts, read_tests(example.fields))
        return [Score(float(value)) for value in self._score_built_in(name, example, replies)]

    def _score_built_in(self, name: str, example: Example, replies: Replies) -> list[float]:
        """Score each reply with the built-in function `name`, which is any but `code` and the environment's reward."""
        texts = replies.texts
        settings = self._settings
        if name == "format":
            return [bool(re.fullmatch(settings.format or "", text.strip(), re.DOTALL)) for text in texts]
        if name == "click":
            target = target_box(example, settings, replies.image_size, self._needs_images)
            clicks = [find_click(extract(text, settings.extract) or "") for text in texts]
            return [is_inside(click, target) for click in clicks]

        # A reply starts with the row's prefill, if it has one. After `The answer is`, the answer is only what the model
        # added, while after `\boxed{` it needs the prefill too. So both forms are scored, and the better one counts.
        prefill = "" if "<think>" in example.student.prefill else example.student.prefill
        score_by_text = {}
        for text in set(texts):
            forms = {text, text.removeprefix(prefill)}
            score_by_text[text] = max(self._compare_with_gold(name, form, example) for form in forms)
        return [score_by_text[text] for text in texts]

    def _compare_with_gold(self, name: str, text: str, example: Example) -> float:
        """Score one reply's text against the row's gold answers, from 0 to 1, with the built-in check `name`."""
        rule = self._settings.extract
        answers = example.answers
        options = example.options
        reply = extract(text, rule) or ""
        if name == "react":
            return makes_gold_calls(reply, example)
        if name in _BENCHMARKS:
            gold_answers = self._gold_answers(answers)
            if rule == "last_number":  # a published metric expects bare digits
                reply = without_unit(reply)
                gold_answers = [without_unit(answer) for answer in gold_answers]
            return _BENCHMARKS[name](reply, gold_answers)

        # In a row with options, the first gold answer is the correct option's letter.
        if options:
            named_letters = options_named(final_answer(reply) if name == "math" else reply, options)
            if named_letters:
                return answers[0] in named_letters
            answers = answers[1:]  # the reply names no option, and the letter must not be compared as a formula
        if name == "choice":
            option_texts = [] if options else [answer for answer in answers if not lone_letter(answer)]
            if find_choice(reply, options) in self._gold_letters(example):
                return True
            return is_correct(reply, option_texts, relaxed=False)

        if rule == "last_number" and is_correct(extract(text, None) or "", answers, relaxed=False):
            return True  # the whole reply equals a gold answer, which need not be a number
        if name == "math" and self._math:
            if rule == "boxed":  # the math checker finds the box itself, and any that stand beside it
                return bool(reply) and self._math.is_correct(extract(text, None) or "", answers, example.origin)
            return self._math.is_correct(reply, self._gold_answers(answers), example.origin)
        return is_correct(reply, [*self._gold_answers(answers), *answers], relaxed=name == "relaxed")

    def _gold_answers(self, answers: Sequence[str]) -> list[str]:
        """Extract the result from each gold answer by `reward.extract`, since one may be a worked solution."""
        return [extract_gold_answer(answer, self._settings.extract) for answer in answers]

    def _gold_letters(self, example: Example) -> set[str | None]:
        """Return the letters of a row's correct options. None in the set stands for an answer that names no letter.

        If one gold answer is a lone letter, the others are that option's text, even if they look labelled, as `E. coli`
        does.
        """
        if example.options:
            return {lone_letter(example.answers[0])}
        gold_answers = self._gold_answers(example.answers)
        lone_letters = {lone_letter(answer) for answer in gold_answers} - {None}
        return lone_letters or {find_choice(answer) for answer in gold_answers}


def _joined_feedback(scores: Sequence[Score]) -> str:
    """Join the feedback that several functions gave one reply, with a line for each."""
    return "\n".join(score.feedback for score in scores if score.feedback)
