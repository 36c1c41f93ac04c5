"""What must be said below a comparison's table."""

from collections.abc import Iterator, Sequence

from opsd import scores
from opsd.reporting.comparison.pools import Pool, can_be_paired
from opsd.reporting.comparison.results import ACCURACY, DIVERGENCE, DRIFT, Result
from opsd.reporting.score_notes import lack_of_gain, mixed_ranking, scoring_notes

_METRICS = {ACCURACY: scores.ACCURACY, DIVERGENCE: scores.DIVERGENCE, DRIFT: scores.DRIFT}


def origins_of(results: Sequence[Result]) -> Iterator[str]:
    """Yield a sentence for each fork. A parent that is in the table goes by the name that it has there."""
    names = {result.run.folder.resolve(): result.name for result in results if result.run and result.is_training}
    for result in results:
        if result.run and (fork := result.run.fork):
            parent = names.get(fork.run.resolve(), fork.run)
            yield f"{result.name} was forked from {parent} at step {fork.step}, and shares the steps up to there."


def notes_on(pools: Sequence[Pool]) -> Iterator[str]:
    """Yield each reason to doubt a cell of the table, or why one is blank."""
    first = pools[0]
    yield from _notes_on_scoring(pools)
    for pool in pools:
        yield from filter(None, map(_what_is_lacking, pool.results))
        for result in pool.results:
            if note := lack_of_gain(result.scores_so_far):
                yield f"{result.name}: {note}"
        if any(len(given) < len(pool.evaluated) for given in pool.questions.values()):
            yield f"The seeds of {pool.name} were not evaluated on the same questions. Their pool has those of all."
        if pool.questions and first.questions and pool.questions.keys() != first.questions.keys():
            shared = len(pool.questions.keys() & first.questions.keys())
            outcome = f"The paired difference is on the {shared:,} that they share." if shared else "They share none."
            yield (
                f"{pool.name} and {first.name} were not evaluated on the same questions: they had "
                f"{len(pool.questions):,} and {len(first.questions):,}. {outcome}"
            )


def _notes_on_scoring(pools: Sequence[Pool]) -> Iterator[str]:
    graded = _showing(pools, ACCURACY)
    ungraded = [pool.name for pool in _showing(pools, DIVERGENCE) if not _showing([pool], ACCURACY)]
    if note := mixed_ranking([pool.name for pool in graded], ungraded):
        yield note

    unknown: dict[str, None] = {}
    for figure, metric in _METRICS.items():
        showing = _showing(pools, figure)
        recorded = [pool for pool in showing if metric in pool.results[0].measures]
        yield from scoring_notes(metric, [(pool.name, pool.results[0].measures[metric]) for pool in recorded])
        results = [result for pool in showing for result in pool.results]
        if len(results) > 1:
            unknown |= dict.fromkeys(result.name for result in results if metric not in result.measures)
    if unknown:
        yield (
            f"The settings of evaluation are not recorded in {', '.join(unknown)}, so they may differ. "
            "Score again with opsd eval to record them."
        )

    for pool in graded[1:]:
        # Settings do not show that a grader's code was edited, or that another version of opsd graded.
        if not pool.is_scored_otherwise(graded[0], scores.ACCURACY) and (count := pool.count_regraded(graded[0])):
            yield (
                f"{pool.name} and {graded[0].name} got different scores for the same reply to {count:,} question(s), "
                "so their graders do not agree."
            )


def _showing(pools: Sequence[Pool], figure: str) -> list[Pool]:
    """Return the pools that have a figure in the table, at the compared step or before training."""
    return [pool for pool in pools if any(figure in result.figures | result.before for result in pool.results)]


def _what_is_lacking(result: Result) -> str | None:
    if result.run and result.step is None:
        return f"{result.name} has only {result.run.steps} step(s)."
    if not result.figures:
        return f"{result.name} has no held-out score at step {result.step}." if result.run else None
    if result.figures.keys() == {DRIFT}:
        return f"{result.name} has no held-out rows, so only its drift was measured."
    if not can_be_paired(result):
        return (
            f"{result.name} has no record of its questions, so it cannot be paired, and they may not be those of the "
            "others. Score its model with opsd eval, and give that predictions.jsonl in its place."
        )
    if result.run and result.is_training and not result.run.finished:
        return f"{result.name} is not finished."
    return None
