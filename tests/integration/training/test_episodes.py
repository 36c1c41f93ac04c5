"""Episodes train as the float64 oracle does, resume exactly, and compose with the rest of a run."""

import json
from functools import partial

import pytest

import opsd
from tests.support import checkpoints, games
from tests.support.checks.training.episodes import check_episodes, write_game
from tests.support.checks.training.runs import TRAINED_TOWER, layout
from tests.support.episode_oracle import oracle_episodes, sampled_turns
from tests.support.files import read_rows, write_rows
from tests.support.interruptions import arm, event_counts
from tests.support.ranks import run_ranks, train, write_config
from tests.support.runs import assert_identical, checkpoint_names


@pytest.fixture(scope="module")
def text_game(tmp_path_factory):
    return write_game(tmp_path_factory.mktemp("text game"), layers=1)


@pytest.fixture(scope="module")
def picture_game(tmp_path_factory):
    """Its teacher's processor makes more tokens of each image than the student's."""
    settings = write_game(tmp_path_factory.mktemp("picture game"), checkpoints.qwen3_vl)
    games.sharpen(settings["teacher.model"])
    return settings


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_episodes_of_text_are_the_oracle_where_one_rank_ends_early(tmp_path, text_game, stage):
    result = check_episodes(tmp_path, text_game | layout(stage), ranks=2)
    assert sorted(len(sampled_turns(rollout)) for rollout in result.rollouts) == [1, 1, 4, 4]


@pytest.mark.parametrize("settings", [layout(0) | TRAINED_TOWER, layout(2), layout(3) | {"train.backbone": "plain"}])
def test_episodes_with_images_are_the_oracle_where_one_rank_sees_none(tmp_path, picture_game, settings):
    result = check_episodes(tmp_path, picture_game | settings, ranks=2)
    illustrated = [rollout["id"] for rollout in result.rollouts if checkpoints.IMAGE in rollout["completion_ids"]]
    assert illustrated == ["game0", "game0"]


def test_a_killed_run_resumes_exactly(tmp_path, text_game):
    settings = text_game | {"train.steps": 3, "train.save_every": 1, "train.learning_rate": 1e-2}
    settings |= {"student.dtype": "bfloat16", "data.eval": text_game["data.train"], "train.zero_stage": 2}
    unbroken = train(tmp_path / "unbroken", settings, 2, prepare=partial(arm, tmp_path / "unbroken")).succeeded()

    folder = tmp_path / "killed"
    last_update = event_counts(tmp_path / "unbroken", rank=1)["optimizer"]
    killed = train(folder, settings, 2, prepare=partial(arm, folder, (1, "optimizer", last_update)))
    assert killed.status != 0 and checkpoint_names(killed)
    resumed = train(folder, settings, 2).succeeded()
    assert "Resuming after step 2" in resumed.output
    assert_identical(resumed, unbroken)


def test_a_broken_environment_stops_all_ranks_with_its_name_and_row_after_a_save(tmp_path, text_game):
    rows = [{"id": f"game{number}", "prompt": "Play.", "turns": 2} for number in range(4)]
    settings = text_game | {"data.train": write_rows(tmp_path / "rows.jsonl", rows), "train.steps": 3}
    settings |= {"rollout.environment": "tests.support.games:Fragile", "train.prompts_per_step": 1}
    result = train(tmp_path, settings, 2).refused("tests.support.games:Fragile", "rows.jsonl, line", "worn out")
    assert [int(name.split("-")[1]) for name in checkpoint_names(result)] == [len(result.steps)] != [0]


def test_rewards_contexts_and_weights_see_the_turns_and_the_environments(tmp_path, text_game):
    seen = {}

    def heard(completions, completion_ids, environments, **columns):
        for turns, environment in zip(completions, environments, strict=True):
            assert [turn["content"] for turn in turns if turn["role"] == "assistant"] == environment.replies
        return [len(environment.replies) for environment in environments]

    def last_turn_only(samples):
        seen["samples"] = samples
        return [[float(at >= sample.turns[-1].tokens.start) for at in range(len(sample.ids))] for sample in samples]

    def count_turns(row, samples):
        return [f"{row.question} It took {len(sample.turns)} turns." for sample in samples]

    loss = {"routing": {"right": "grpo", "wrong": "distil", "all_wrong": "distil"}, "token_weights": last_turn_only}
    config = write_config(tmp_path, text_game)
    result = opsd.train(config, loss=loss, reward={"functions": [heard]}, teacher={"context": count_turns})

    rollouts = read_rows(result.output_dir / "rollouts.jsonl")
    for sample, rollout in zip(seen["samples"], rollouts, strict=True):
        assert [list(sample.ids[turn.tokens]) for turn in sample.turns] == sampled_turns(rollout)
        game = games.Echo()
        assert sample.opening == (game.reset(**sample.row) or "")
        assert [turn.observation for turn in sample.turns] == [game.step(turn.text) for turn in sample.turns]
        assert sample.reward == game.get_reward() + len(sample.turns)
        assert sample.correct == (game.get_reward() == 1)
    assert result.metrics[-1]["context/teacher"] == 1


def test_episodes_that_open_differently_each_train_behind_their_own_prompt(tmp_path, text_game):
    settings = text_game | {"rollout.environment": "tests.support.games:Shuffled", "rollout.samples_per_prompt": 3}
    result = check_episodes(tmp_path, settings, ranks=1)
    assert len({rollout["episode"]["opening"] for rollout in result.rollouts}) == 6


def test_held_out_episodes_get_the_oracles_divergence_and_their_environments_verdict(tmp_path, picture_game):
    settings = picture_game | {"rollout.temperature": 0, "rollout.samples_per_prompt": 1}
    rows = settings["data.train"]
    result = train(tmp_path, settings | {"data.eval": rows}).succeeded()

    # The first step's greedy episodes are those of the evaluation before it.
    metrics, _ = oracle_episodes(
        settings["student.model"], settings["teacher.model"], rows, result.rollouts, games.Gallery
    )
    before = result.evaluations[0]
    assert before["eval/divergence"] == pytest.approx(metrics["loss"], rel=2e-4)
    assert before["eval/mean_turns"] == 2.5
    verdicts = read_rows(min(result.folder.glob("verdicts/*.jsonl")))
    rewards = {rollout["id"]: rollout["episode"]["reward"] for rollout in result.rollouts}
    assert {verdict["id"]: verdict["correct"] for verdict in verdicts} == {
        row: reward == 1 for row, reward in rewards.items()
    }


def test_the_probe_plays_episodes_and_gives_each_side_its_wins(tmp_path, text_game):
    settings = text_game | {"data.eval": text_game["data.train"]}
    result = run_ranks(tmp_path, ["probe", "--config", write_config(tmp_path, settings)]).succeeded()
    for side in ("student", "teacher"):
        verdicts = read_rows(result.folder / f"probe/{side}.jsonl")
        assert [len(verdict["episode"]["turns"]) for verdict in verdicts] == [4, 1]
        assert all(verdict["correct"] == (verdict["episode"]["reward"] == 1) for verdict in verdicts)


def test_without_rewards_the_probes_controls_read_the_observations_too(tmp_path, text_game):
    path = text_game["data.train"]
    rows = read_rows(path)
    settings = text_game | {"data.eval": path, "rollout.environment": "tests.support.games:Unscored"}
    result = run_ranks(tmp_path, ["probe", "--config", write_config(tmp_path, settings)]).succeeded()

    found = json.loads((result.folder / "probe.json").read_text())
    unhinted = write_rows(tmp_path / "unhinted.jsonl", [row | {"teacher_prompt": row["prompt"]} for row in rows])
    scored = opsd.evaluate(write_config(tmp_path / "again", settings | {"data.eval": unhinted}))
    assert found["divergence/teacher_without_privilege"] == pytest.approx(scored.metrics["eval/divergence"], rel=1e-4)


def test_a_teacher_does_not_score_an_episode_that_its_own_images_take_past_its_context(tmp_path):
    settings = write_game(tmp_path / "game", checkpoints.qwen3_vl, turns=(2, 1, 9), context=400, most_tokens=12)
    games.sharpen(settings["teacher.model"], side=200)
    rows = [row | {"images": []} for row in read_rows(settings["data.train"])]
    settings |= {"data.train": write_rows(tmp_path / "rows.jsonl", rows), "rollout.max_new_tokens": 300}
    result = train(tmp_path, settings).succeeded()
    (step,) = result.steps
    assert 2 <= step["episode/too_long/teacher"] <= 4 and step["loss"] > 0
    assert "teacher does not score" in result.output
