"""A step with a teacher of the student's tokenizer, beside one whose teacher has other ids or another vocabulary."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from scripts.benchmarks.trainers import time_opsd
from scripts.benchmarks.workloads import Job, Workload
from tests.support import tokenizer_pairs
from tests.support.files import REPOSITORY

_TURNS = 2  # the machine's speed drifts, so the two sides of a comparison alternate
# With their bytes and special tokens, both vocabularies fit the narrow models' heads of 2,048.
_STUDENT_MERGES = 1789
_TEACHER_MERGES = 1650


def compare_teachers(job: Job) -> Iterator[str]:
    """Time the workload with a renumbered teacher, and then with two vocabularies that were trained on the manual."""
    workload = job.workload
    renumbered = tokenizer_pairs.renumbered(workload.teacher, job.folder / "renumbered")
    yield from _compare(job, workload, renumbered, "renumbered")

    corpus = [line for page in sorted(REPOSITORY.glob("docs/*.md")) for line in page.read_text().splitlines()]
    byte_level = tokenizer_pairs.byte_level_tokenizer(merges=_STUDENT_MERGES, corpus=corpus)
    sentencepiece = tokenizer_pairs.sentencepiece_tokenizer(merges=_TEACHER_MERGES, corpus=corpus)
    student = _copy(workload.student, job.folder / "student")
    teacher = _copy(workload.teacher, job.folder / "teacher")
    other_teacher = _copy(workload.teacher, job.folder / "other-teacher")
    byte_level.save_pretrained(student)
    byte_level.save_pretrained(teacher)
    sentencepiece.save_pretrained(other_teacher)
    yield from _compare(job, replace(workload, student=student, teacher=teacher), other_teacher, "another vocabulary")
    yield f"The bridge from Qwen3's vocabulary to SmolLM2's is built in {job.apart(_time_bridge, job.folder):.1f} s."


def _compare(job: Job, usual: Workload, other_teacher: str, name: str) -> Iterator[str]:
    rows = usual.write_rows(job.folder)
    workloads = {"the same ids": usual, name: replace(usual, teacher=other_teacher)}
    seconds = dict.fromkeys(workloads, 0.0)
    for turn in range(_TURNS):
        for number, (title, workload) in enumerate(workloads.items()):
            settings = workload.settings(job.folder / f"{name}-{turn}-{number}", rows)
            timing = job.apart(time_opsd, settings, workload.steps)
            seconds[title] += timing.median()
            exact = f", {timing.mean('alignment/exact'):.0%} aligned" if workload is not usual else ""
            yield f"{title}: {timing}; {timing.mean('completion/tokens'):,.0f} tokens{exact}"
    yield f"The step takes {seconds[name] / seconds['the same ids']:.2f} times as long."


def _copy(checkpoint: str, folder: Path) -> str:
    return str(shutil.copytree(checkpoint, folder))


def _time_bridge(folder: Path) -> float:
    """Time all that a run does at its start for a teacher of another vocabulary."""
    import torch

    from opsd.alignment import build_bridge, check_tokenizer_pair
    from opsd.holders import open_model

    sides = []
    for role, name in (("student", "smollm2"), ("teacher", "qwen")):
        tokenizer = tokenizer_pairs.published_tokenizer(name, folder / f"{name}-files")
        pretrained = open_model(role, tokenizer_pairs.model_over(folder / name, tokenizer), {}, None, {})
        sides.append((pretrained, pretrained.skeleton(torch.float32)))
    student, teacher = sides
    start = time.perf_counter()
    check_tokenizer_pair(student[0], teacher[0])
    build_bridge(student, teacher, merges_stop_ids=True, device=torch.device("cpu"))
    return time.perf_counter() - start
