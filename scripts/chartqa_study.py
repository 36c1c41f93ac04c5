"""Repeats the study of docs/measurements.md: does distillation teach SmolVLM-256M more than the form of an answer?

Run it from the checkout: python -m scripts.chartqa_study FOLDER. Other arguments change the recipe for every job, as
in --student.dtype bfloat16. It can be stopped at any time, and the same command continues.
"""

import argparse
import signal
import sys
from collections.abc import Iterable
from pathlib import Path

from opsd.atomic_io import lock_file
from opsd.config import Config, load_config
from opsd.errors import UserError
from scripts.study.jobs import RECIPE, Study
from scripts.study.methods import CONTROLS, DISTILLATIONS, METHODS, PROBED, SHUFFLED
from scripts.study.splits import charts_in, divide

SIZES = {"held_out": 600, "tuning": 240, "training": 480}  # in questions


def run(study: Study, recipe: Config, seeds: int) -> None:
    verdicts = {name: study.probe(name, METHODS[name] | {"eval.limit": limit}) for name, limit in PROBED.items()}

    def trained(name: str, seed: int) -> Path:
        return study.train(f"{name}-{seed}", METHODS[name] | {"seed": seed})

    def best(names: Iterable[str]) -> str:
        return max(names, key=tuned.__getitem__)

    tuned = {name: study.score("tuning", f"{name}-0", trained(name, 0)) for name in METHODS if name not in SHUFFLED}
    control, winner = best(CONTROLS), best(DISTILLATIONS)

    # All choices are made, and only now is the held-out set read.
    finals = {control: seeds, winner: seeds}
    finals |= {name: 1 for name in METHODS if name not in (*CONTROLS, winner)}
    runs = {f"{name}-{seed}": trained(name, seed) for name, count in finals.items() for seed in range(count)}
    models: dict[str, Path | str] = {**runs, "untrained": recipe.student.model, "teacher": recipe.teacher.model}
    for name, model in models.items():
        study.score("held_out", name, model)

    for name, verdict in verdicts.items():
        print(f"\nThe probe of {name}: {verdict}")
    tables = {
        "tuning": ("tuning", [f"{name}-0" for name in dict.fromkeys([control, *tuned])]),
        "held_out": ("held_out", list(models)),
        "beside_the_teacher": ("held_out", ["teacher", *(f"{winner}-{seed}" for seed in range(seeds))]),
    }
    for title, (rows, names) in tables.items():
        print(f"\n{title}:\n\n{study.compare(rows, names, title)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "data", type=Path, metavar="FOLDER", help="holds ChartQA's JSON files beside png/, at any depth"
    )
    parser.add_argument("--folder", type=Path, default=Path("runs/chartqa_study"), help="default: %(default)s")
    parser.add_argument("--seeds", type=_count, default=3, help="of the control and the best distillation; default: 3")
    parser.add_argument("--sets-only", action="store_true", help="write the three sets of questions, and run no job")
    for name, size in SIZES.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=_count, default=size, help=f"questions; default: {size}"
        )
    options, overrides = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        recipe, study = load_config(RECIPE, overrides), Study(options.folder.resolve(), overrides)
        sets = divide(charts_in(options.data), {name: getattr(options, name) for name in SIZES})
        with lock_file(study.folder / ".lock"):
            study.prepare(sets)
            for name, rows in sets.items():
                print(f"{name}: {len(rows)} questions about {len({row['image'] for row in rows})} charts", flush=True)
            if not options.sets_only:
                run(study, recipe, options.seeds)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command continues.", file=sys.stderr)
        sys.exit(130)


def _count(text: str) -> int:
    if (count := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"should be at least 1, not {text}")
    return count


if __name__ == "__main__":
    main()
