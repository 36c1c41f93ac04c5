"""The game, the rows and the recipe of examples/feeding, and the controls of its study."""

import json

import pytest

from examples.feeding.game import FOODS, STRANGERS, FeedingGame
from examples.feeding.rows import INSTRUCTION, make_sets
from opsd.config import load_config
from scripts.agent_study import EPISODES_PER_STEP, LEARNING_RATES, RECIPE, STEPS, Study, sft_settings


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


def test_the_recipe_is_the_studys_run_and_passes_once_over_the_routes():
    train = load_config(str(RECIPE)).train
    assert (train.steps, train.prompts_per_step, train.learning_rate) == (STEPS, EPISODES_PER_STEP, LEARNING_RATES[0])
    assert len(make_sets()["train"]) == STEPS * EPISODES_PER_STEP


def test_sft_takes_as_many_episodes_and_updates_as_distillation(tmp_path):
    def episode(route, sample):
        mistakes = route % 2
        turn = [{"role": "user", "content": "wolf"}, {"role": "assistant", "content": f"sample {sample}"}]
        return {"messages": turn * (3 + mistakes), "mistakes": mistakes, "reward": 1.0}

    groups = [[episode(route, sample) for sample in range(4)] for route in range(160)]
    (tmp_path / "teacher_episodes.json").write_text(json.dumps(groups))
    study = Study(tmp_path, steps=10, threads=None)
    assert len(study.training_rows) == 80
    for method, reply, episodes, turns_per_step in [
        ("sft_greedy", "sample 0", 80, 28),
        ("sft_sampled", "sample 3", 80, 28),
        ("sft_flawless", "sample 3", 40, 12),
    ]:
        settings = sft_settings(study.teacher_episodes(method, seed=2), study.steps)
        assert [row["messages"][-1]["content"] for row in settings["data.train"]] == [reply] * episodes
        assert settings["train.prompts_per_step"] == turns_per_step
