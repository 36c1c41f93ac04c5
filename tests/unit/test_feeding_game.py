"""The game and the rows of examples/feeding."""

import pytest

from examples.feeding.game import FOODS, STRANGERS, FeedingGame
from examples.feeding.rows import INSTRUCTION, make_sets


@pytest.mark.parametrize(
    ("replies", "observations", "reward"),
    [
        (["wolf tea", "Soup.", "fox cake\n"], ["bear", "fox", None], 1),
        (["wolf pie", "rat bread", "bear soup", "fox cake"], ["rat", "bear", "fox", None], 1),
        (["wolf tea", "bear soup", "", "rat bread"], ["bear", "fox", "rat", None], 1),
        (["tea or pie", "rat tea"], ["rat", None], 0),
        (["wolf pie", "rat bread", "bear soup", "fox pie"], ["rat", "bear", "fox", None], 0),
        (["wolf tea", "bear soup", "fox pie"], ["bear", "fox", "rat"], 0),
    ],
    ids=["flawless", "recovers", "recovers at the end", "lost in the cellar", "second mistake", "cut off"],
)
def test_one_mistake_leads_through_the_cellar_and_a_second_loses(replies, observations, reward):
    game = FeedingGame()
    game.reset(route=["wolf", "bear", "fox"], cellar="rat", id="unused")
    assert [game.step(reply) for reply in replies] == observations
    assert game.get_reward() == reward


def test_no_route_comes_twice_and_strangers_are_only_held_out():
    sets = make_sets()
    routes = [tuple(row["route"]) for rows in sets.values() for row in rows]
    assert len(set(routes)) == len(routes) == 288
    for name, rows in sets.items():
        assert {len(STRANGERS.keys() & row["route"]) for row in rows} == {1 if name.endswith("stranger") else 0}
    assert sets == make_sets()


def test_only_the_teacher_is_shown_the_foods():
    for row in make_sets()["test_stranger"]:
        assert [message["content"] for message in row["prompt"]] == [INSTRUCTION, row["route"][0]]
        assert row["teacher_prompt"][-1] == row["prompt"][-1]
        worked_turns = {message["content"] for message in row["teacher_prompt"] if message["role"] == "assistant"}
        assert worked_turns == {f"{animal} {FOODS[animal]}" for animal in [*row["route"], row["cellar"]]}
