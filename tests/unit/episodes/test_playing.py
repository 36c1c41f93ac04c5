"""The rules of an episode, with scripted turns in place of an engine."""

import pytest

from opsd.episodes import (
    Environments,
    begin_episodes,
    encode_trajectory,
    finish_episodes,
    replies_of,
    turns_of,
    with_opening,
)
from opsd.errors import UserError
from opsd.holders import open_student
from opsd.models import encode
from opsd.rewards import Grader
from opsd.types import Example, FinishReason, Message, Trajectory, View
from tests.support import checkpoints
from tests.support.checkpoints import EOS
from tests.support.games import Echo, picture
from tests.support.parts import make_config

CALL = '<tool_call>{"name": "double", "arguments": {"number": 21}}</tool_call>'


def double(number: int) -> int:
    """Double a number.

    Args:
        number: The number.
    """
    return 2 * number


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.text_model(tmp_path_factory.mktemp("model"), layers=1)


class Script:
    """Plays one episode in which the student says these texts, as far as the episode lets it."""

    def __init__(self, model, said, settings, prompt="Go.", answers=(), **columns):
        self.config = make_config({"student.model": model, "rollout.max_new_tokens": 1000} | settings)
        self.family = open_student(self.config).family
        self.environments = Environments(self.config)
        view = View((Message("user", (prompt,)),), ())
        self.example = self.environments.add_tools(Example(1, "rows, line 1", view, view, answers, columns))
        groups = begin_episodes(
            self.environments, self.family, [self.example], [[0]], self._prompt, self.config.rollout
        )
        (self.episode,) = groups[0]
        self.seeds = []
        for text in said:
            ids = (*self.family.tokenizer.encode(text), EOS)[: self.episode.turn_cap]
            self.seeds.append(self.episode.turn_seed)
            reason = FinishReason.of(ids, [EOS], self.episode.turn_cap)
            self.episode.end_turn(Trajectory.unmasked(ids, reason)).result()
            if self.episode.observe() is None:
                break
        ((self.trajectory,),) = finish_episodes(groups)
        self.environments.close()

    def _prompt(self, _, opening):
        return encode(self.family, with_opening(self.example, opening).student)

    def grades(self):
        grader = Grader(self.config, has_environment_reward=self.environments.has_reward)
        grader.require_gradable(self.example, check=True, rewards=True)
        return grader.grade(self.example, replies_of([self.episode], [self.trajectory]), 1, check=True, rewards=True)


def test_a_call_is_answered_and_a_turn_without_one_ends_the_episode(model):
    played = Script(model, [CALL, "42", "never said"], {"rollout.tools": [double]}, answers=("42",))
    trajectory = played.trajectory
    decode = played.family.tokenizer.decode
    assert decode(trajectory.ids) == f"{CALL}<|im_end|><|im_start|>user 42<|im_end|>assistant:42<|im_end|>"
    assert decode(trajectory.loss_ids) == f"{CALL}<|im_end|>42<|im_end|>"
    assert trajectory.finish_reason is FinishReason.STOP_ID
    assert len(set(played.seeds)) == 2
    first, last = turns_of(trajectory)
    assert first.calls == [{"name": "double", "arguments": {"number": 21}, "failed": False}]
    assert (first.observation, last.observation) == ("42", None)
    assert played.grades().correct == [True]

    transcript = encode_trajectory(played.family, played.example.student, trajectory)
    assert (transcript.ids, transcript.loss_mask) == (trajectory.ids, trajectory.loss_mask)


def test_an_endless_caller_ends_at_the_cap_on_turns_and_its_last_call_is_not_run(model):
    trajectory = Script(model, [CALL] * 9, {"rollout.tools": [double], "rollout.max_turns": 3}).trajectory
    assert trajectory.finish_reason is FinishReason.TURNS
    assert [turn.calls[0]["failed"] for turn in turns_of(trajectory)] == [False, False, None]


def test_at_any_cap_on_tokens_an_episode_is_a_start_of_the_uncut_one_with_no_part_of_an_observation(model):
    settings = {"rollout.environment": Echo}
    whole = Script(model, ["ab", "cd"], settings, turns=2).trajectory
    observation_ends = whole.loss_positions[3]
    assert whole.finish_reason is FinishReason.ENVIRONMENT
    for cap in (1, 2, 3, 4, observation_ends - 1, observation_ends, observation_ends + 1):
        cut = Script(model, ["ab", "cd"], settings | {"rollout.max_new_tokens": cap}, turns=2).trajectory
        length = 3 if 3 < cap < observation_ends else cap
        assert (cut.ids, cut.loss_mask) == (whole.ids[:length], whole.loss_mask[:length])
        assert cut.finish_reason is FinishReason.LENGTH
        assert cut.episode.dropped_observation == (length < cap)


def test_step_is_told_a_cut_turn_and_the_last_turn(model):
    settings = {"rollout.environment": Echo, "rollout.max_turns": 2, "rollout.max_turn_tokens": 3}
    played = Script(model, ["north", "up", "never said"], settings, turns=9)
    assert played.episode.executor.environment.replies == ["nor", "up"]
    assert played.family.tokenizer.decode(played.trajectory.ids).startswith("nor<|im_end|><|im_start|>user Heard")
    assert played.trajectory.finish_reason is FinishReason.TURNS


def test_beside_tools_step_gets_the_turns_without_calls(model):
    played = Script(model, [CALL, "42"], {"rollout.environment": Echo, "rollout.tools": [double]}, turns=1)
    assert played.episode.executor.environment.replies == ["42"]
    assert played.trajectory.finish_reason is FinishReason.ENVIRONMENT


class HalfRight(Echo):
    def get_reward(self):
        return 0.5


@pytest.mark.parametrize(
    ("settings", "is_correct", "total"),
    [
        ({}, False, 0.5),
        ({"data.answer_match": "relaxed"}, True, 0.5),
        ({"reward.functions": ["exact"]}, False, 1.5),
        ({"reward.functions": ["exact", {"name": "environment", "weight": 4}]}, False, 3),
    ],
)
def test_an_environments_reward_adds_to_the_listed_ones_and_is_the_default_check(model, settings, is_correct, total):
    grades = Script(model, ["42"], settings | {"rollout.environment": HalfRight}, answers=("42",), turns=1).grades()
    assert (grades.correct, grades.totals) == ([is_correct], [total])


def test_a_reward_of_none_does_not_apply(model):
    unscored = type("Unscored", (Echo,), {"get_reward": lambda self: None})
    grades = Script(model, ["42"], {"rollout.environment": unscored}, turns=1).grades()
    assert (grades.rewards, grades.totals) == ({"environment": [None]}, [0])


def test_the_reward_of_an_environment_that_has_none_is_refused(model):
    played = Script(model, ["42"], {"rollout.tools": [double], "data.answer_match": "environment"})
    with pytest.raises(UserError, match="get_reward"):
        played.grades()


@pytest.mark.parametrize(
    ("prompt", "opening", "cause"),
    [("Go.", "x" * 4000, "past its"), ("", None, "no prompt"), ("Go.", picture(1), "takes no images")],
    ids=["too long", "empty", "an image"],
)
def test_a_prompt_is_checked_once_it_has_its_opening(model, prompt, opening, cause):
    with pytest.raises(UserError, match=cause):
        Script(model, [], {"rollout.environment": Echo}, prompt=prompt, turns=1, opening=opening)
