"""Trains SmolLM2-135M on the game in examples/feeding with each method, and prints Markdown tables of its wins.

Run it from the checkout: python -m scripts.agent_study. It can be stopped and run again: finished jobs are kept by
their names, and the rest resume. So give another --folder after a change to the game or the recipe.
"""

import argparse
import json
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import opsd
from examples.feeding.rows import Message, Row, make_sets, write_sets
from opsd.atomic_io import replace_text

RECIPE = Path(__file__).parents[1] / "examples/feeding/recipe.yaml"
STEPS = 20
EPISODES_PER_STEP = 8
SEEDS = (0, 1, 2)  # the first also chooses the learning rate
LEARNING_RATES = (2e-3, 1e-3, 4e-3)  # the first wins a tie
ROUTE_KINDS = ("regulars", "stranger")
METHODS = {
    "distillation": "On-policy distillation",
    "sft_sampled": "SFT on the teacher's sampled episodes",
    "shown_nothing": "Distillation from a teacher shown nothing",
    "sft_greedy": "SFT on the teacher's greedy episodes",
    "sft_flawless": "SFT on the sampled episodes that have no mistake",
}
# A run is given no held-out rows, so that it cannot look at them.
TRAINING = {"data.eval": [], "train.save_every": 0, "logging.wandb": "disabled", "logging.explained_prompts": 0}
SCORING = {"eval.teachers": False, "eval.divergence": False}

Wins = dict[str, float]  # the share of games won, by kind of route


@dataclass(frozen=True)
class TeacherEpisode:
    """One game of the teacher's, as a chat behind the student's prompt."""

    messages: list[Message]
    mistakes: int
    reward: float


@dataclass(frozen=True)
class Study:
    """The study's folder, and the jobs that fill it."""

    folder: Path
    steps: int
    threads: int | None

    @property
    def training_rows(self) -> list[Row]:
        """The routes that a run passes over once."""
        return make_sets()["train"][: self.steps * EPISODES_PER_STEP]

    def rows(self, name: str) -> str:
        """Return the file of a set of rows."""
        return str(self.folder / "rows" / f"{name}.jsonl")

    def teacher_episodes(self, method: str, seed: int) -> list[TeacherEpisode]:
        """Return the teacher's episodes on the training routes that the SFT `method` takes under this seed."""
        path = self.folder / "teacher_episodes.json"
        if not path.exists():
            replace_text(path, json.dumps(self._play_teacher()))
        sample = 0 if method == "sft_greedy" else 1 + SEEDS.index(seed)
        groups = json.loads(path.read_bytes())[: len(self.training_rows)]
        episodes = [TeacherEpisode(**group[sample]) for group in groups]
        if method == "sft_flawless":
            return [episode for episode in episodes if not episode.mistakes]
        return episodes

    def wins(self, method: str, learning_rate: float, seed: int, split: str) -> Wins:
        """Return a model's greedy wins on the `validation` or `test` routes, after training it if need be."""
        name = f"{method}-{learning_rate}-{seed}"
        folder = self.folder / f"steps-{self.steps}"
        path = folder / split / name / "wins.json"
        if not path.exists():
            model = folder / "runs" / name / "final"
            if not model.exists():
                print(f"\n== Training {name}", flush=True)
                self._train(method, learning_rate, seed, model.parent)
            print(f"\n== Scoring {name} on the {split} routes", flush=True)
            sources = [{"path": self.rows(f"{split}_{kind}"), "name": kind} for kind in ROUTE_KINDS]
            settings = {**SCORING, "data.eval": sources}
            metrics = opsd.evaluate(RECIPE, model, **self._settings(path.parent, settings)).metrics
            wins = {kind: metrics[f"source/{kind}/eval/accuracy"] for kind in ROUTE_KINDS}
            replace_text(path, json.dumps(wins))
        return json.loads(path.read_bytes())

    def validation_wins(self, method: str, learning_rate: float) -> float:
        """Return the figure by which a learning rate is chosen."""
        return fmean(self.wins(method, learning_rate, SEEDS[0], "validation").values())

    def test_wins(self, method: str, seed: int) -> Wins:
        """Return the wins on the test routes, at the method's best learning rate."""
        learning_rate = max(LEARNING_RATES, key=lambda rate: self.validation_wins(method, rate))
        return self.wins(method, learning_rate, seed, "test")

    def _settings(self, output_dir: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
        shared = {"output_dir": str(output_dir), "data.train": self.training_rows, "train.cpu_threads": self.threads}
        return {**shared, **settings}

    def _train(self, method: str, learning_rate: float, seed: int, output_dir: Path) -> None:
        settings: dict[str, Any] = {**TRAINING, "seed": seed, "train.learning_rate": learning_rate}
        settings |= {"train.steps": self.steps, "train.prompts_per_step": EPISODES_PER_STEP}
        if method == "shown_nothing":
            settings["teacher.context"] = "student"
        elif method != "distillation":
            settings |= sft_settings(self.teacher_episodes(method, seed), self.steps)
        opsd.train(RECIPE, **self._settings(output_dir, settings))

    def _play_teacher(self) -> list[list[dict[str, Any]]]:
        """Play each training route with the lesson in the prompt: once greedily, and then once for each seed."""
        print("\n== Playing the teacher's episodes", flush=True)
        rows = {row["id"]: row for row in make_sets()["train"]}
        groups = {}

        def record(completions: list[list[Message]], environments: list[Any], route: list[list[str]]) -> list[float]:
            row = rows["-".join(route[0])]
            groups[row["id"]] = [
                {"messages": row["prompt"] + turns, "mistakes": game.mistakes, "reward": game.get_reward()}
                for turns, game in zip(completions, environments, strict=True)
            ]
            return [game.get_reward() for game in environments]

        lessons = [row | {"prompt": row["teacher_prompt"]} for row in rows.values()]
        settings = {**SCORING, "data.eval": lessons, "data.answer_match": record, "eval.samples": len(SEEDS)}
        opsd.evaluate(RECIPE, **self._settings(self.folder / "teacher", settings))
        return [groups[row_id] for row_id in rows]


def sft_settings(episodes: Sequence[TeacherEpisode], steps: int) -> dict[str, Any]:
    """Return the settings that pass once over every turn of the episodes, in `steps` updates."""
    turns = sum(message["role"] == "assistant" for episode in episodes for message in episode.messages)
    return {
        "data.train": [{"messages": episode.messages} for episode in episodes],
        "data.turns": "all",
        "loss.routing": "sft",
        "train.prompts_per_step": math.ceil(turns / steps),
    }


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")


def print_results(study: Study, methods: Sequence[str]) -> None:
    """Print the test wins, the tuning, and how often the teacher's own episodes leave its path."""
    test_rows = []
    tuning_rows = []
    teacher_rows = []
    for method in methods:
        title = METHODS[method]
        by_kind = [[study.test_wins(method, seed)[kind] for seed in SEEDS] for kind in ROUTE_KINDS]
        cells = [f"{fmean(shares):.1%} ({', '.join(f'{share:.1%}' for share in shares)})" for shares in by_kind]
        test_rows.append([title, *cells])
        tuning_rows.append([title, *(f"{study.validation_wins(method, rate):.1%}" for rate in LEARNING_RATES)])
        if method.startswith("sft"):
            episodes = [episode for seed in SEEDS for episode in study.teacher_episodes(method, seed)]
            won = fmean(episode.reward for episode in episodes)
            fell = fmean(episode.mistakes > 0 for episode in episodes)
            teacher_rows.append([title, f"{won:.1%}", f"{fell:.1%}"])
    print_table(["Test wins: mean (by seed)", "New routes", "New routes with a stranger"], test_rows)
    print_table(["Validation wins at a learning rate of", *map(str, LEARNING_RATES)], tuning_rows)
    print_table(["The episodes of", "Are won", "Reach the cellar"], teacher_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=Path("runs/agent_study"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--steps", type=int, choices=range(2, STEPS + 1), default=STEPS, metavar=f"2..{STEPS}")
    parser.add_argument("--threads", type=int, help="CPU threads. By default, all cores are used.")
    arguments = parser.parse_args()
    study = Study(arguments.folder, arguments.steps, arguments.threads)
    write_sets(study.folder / "rows")
    try:
        # Seed by seed, so that a study that is stopped early has a figure for every method.
        for seed in SEEDS:
            for method in arguments.methods:
                study.test_wins(method, seed)
    except opsd.UserError as error:
        sys.exit(f"error: {error}")
    print_results(study, arguments.methods)


if __name__ == "__main__":
    main()
