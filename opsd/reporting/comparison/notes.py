"""The notes below a comparison's table: where forks came from, and the caveats on its cells."""

from collections.abc import Iterator, Sequence

from opsd import scores
from opsd.reporting.comparison.pools import Pool, can_be_paired
from opsd.reporting.comparison.results import ACCURACY, DIVERGENCE, DRIFT, EvaluationResult
from opsd.reporting.score_notes import lack_of_gain, mixed_metrics_note, scoring_notes

_METRICS = {ACCURACY: scores.ACCURACY, DIVERGENCE: scores.DIVERGENCE, DRIFT: scores.DRIFT}


def fork_notes(results: Sequence[EvaluationResult]) -> Iterator[str]:
    """Yield a sentence for each result that is a fork, naming its parent as the table does if that is in it."""
    name_by_folder = {
        result.run.folder.resolve(): result.name for result in results if result.run and result.is_training
    }
    for result in results:
        fork = result.run.fork if result.run else None
        if fork:
            parent = name_by_folder.get(fork.run.resolve(), fork.run)
            yield f"{result.name} was forked from {parent} at step {fork.step}, and shares the steps up to there."


def comparison_notes(pools: Sequence[Pool]) -> Iterator[str]:
    """Yield the caveats on a comparison's table: each reason to doubt a cell, or why one is blank."""
    baseline = pools[0]
    yield from _notes_on_scoring(pools)
    for pool in pools:
        for result in pool.results:
            note = _incompleteness_note(result)
            if note:
                yield note
        for result in pool.results:
            note = lack_of_gain(result.scores_so_far)
            if note:
                yield f"{result.name}: {note}"

        if any(len(verdicts) < len(pool.evaluated) for verdicts in pool.questions.values()):
            yield f"The seeds of {pool.name} were not evaluated on the same questions. Their pool has those of all."
        if pool.questions and baseline.questions and pool.questions.keys() != baseline.questions.keys():
            shared_count = len(pool.questions.keys() & baseline.questions.keys())
            consequence = "They share none."
            if shared_count:
                consequence = f"The paired difference is on the {shared_count:,} that they share."
            yield (
                f"{pool.name} and {baseline.name} were not evaluated on the same questions: they had "
                f"{len(pool.questions):,} and {len(baseline.questions):,}. {consequence}"
            )


def _notes_on_scoring(pools: Sequence[Pool]) -> Iterator[str]:
    """Yield the caveats about pools that were scored by different metrics, settings or graders, or by unknown ones."""
    graded_pools = _pools_with_figure(pools, ACCURACY)
    ungraded_names = [
        pool.name for pool in _pools_with_figure(pools, DIVERGENCE) if not _pools_with_figure([pool], ACCURACY)
    ]
    note = mixed_metrics_note([pool.name for pool in graded_pools], ungraded_names)
    if note:
        yield note

    names_without_settings = []
    for figure, metric in _METRICS.items():
        figure_pools = _pools_with_figure(pools, figure)
        recorded_pools = [pool for pool in figure_pools if metric in pool.results[0].measures]
        yield from scoring_notes(metric, [(pool.name, pool.results[0].measures[metric]) for pool in recorded_pools])
        results = [result for pool in figure_pools for result in pool.results]
        if len(results) > 1:
            names_without_settings += [result.name for result in results if metric not in result.measures]
    if names_without_settings:
        names = ", ".join(dict.fromkeys(names_without_settings))
        yield (
            f"The settings of evaluation are not recorded in {names}, so they may differ. "
            "Score again with opsd eval to record them."
        )

    # Equal settings do not rule out that a grader's code was edited, or that another version of opsd graded.
    for pool in graded_pools[1:]:
        baseline = graded_pools[0]
        if pool.is_scored_differently(baseline, scores.ACCURACY):
            continue
        regraded_count = pool.count_regraded(baseline)
        if regraded_count:
            yield (
                f"{pool.name} and {baseline.name} got different scores for the same reply to {regraded_count:,} "
                "question(s), so their graders do not agree."
            )


def _pools_with_figure(pools: Sequence[Pool], figure: str) -> list[Pool]:
    """Return the pools that have a figure in the table, at the compared step or before training."""
    return [pool for pool in pools if any(figure in result.figures | result.before for result in pool.results)]


def _incompleteness_note(result: EvaluationResult) -> str | None:
    """Return a note on why a result's row in the table is incomplete or provisional, or None if it is neither."""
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
