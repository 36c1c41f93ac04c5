"""A rank's resident memory with a model of 2 GB, above that of the same run with a tiny one."""

import ctypes
import json
import os
import resource
import shutil
from functools import partial
from pathlib import Path

from tests.support.ranks import run_ranks, train


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def note_peaks(folder):
    """After loading or resuming, and after writing final/. The steps between gather the whole student to sample."""
    from opsd.training import Trainer

    peaks, write = {}, Trainer._write_final

    def writing(trainer):
        ctypes.CDLL(None).malloc_trim(0)  # what sampling has freed
        Path("/proc/self/clear_refs").write_text("5")
        write(trainer)
        line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
        peaks["final"] = int(line.split()[1]) * 1024 / 1e9
        (folder / f"peaks-{os.environ['RANK']}.json").write_text(json.dumps(peaks))

    def starting(trainer, start=Trainer.train):
        peaks["start"] = peak_gb()
        start(trainer)

    Trainer._write_final, Trainer.train = writing, starting


def exporting(folder, arguments):
    from opsd.cli import main

    main(arguments)
    (folder / "exported.txt").write_text(str(peak_gb()))


def test_under_zero_3_no_rank_holds_the_whole_student_to_load_resume_or_export(tmp_path, large_models):
    tiny, large, size, settings = large_models
    settings = settings | {"teacher.model": "self", "teacher.placement": "sharded", "train.zero_stage": 3}
    settings |= {"student.lora": {"r": 2, "merge": True}}

    def peaks(folder, student):
        found = {}
        for steps, start in ((1, "loading"), (2, "resuming")):
            own = settings | {"student.model": student, "train.steps": steps}
            result = train(folder, own, 2, prepare=partial(note_peaks, folder)).succeeded()
            ranks = [json.loads((folder / f"peaks-{rank}.json").read_text()) for rank in range(2)]
            found |= {start: max(each["start"] for each in ranks), "final": max(each["final"] for each in ranks)}
        arguments = ["export", str(result.folder), str(folder / "out"), "--merge-lora"]
        run_ranks(folder, None, prepare=partial(exporting, folder, arguments)).succeeded()
        found["export"] = float((folder / "exported.txt").read_text())
        shutil.rmtree(folder)
        return found

    least, most = peaks(tmp_path / "tiny", tiny), peaks(tmp_path / "large", large)
    added = {name: round(most[name] - least[name], 2) for name in most}
    print(f"\nA student of {size:.2f} GB, which is also the teacher, adds {added}")
    shares = {"loading": 0.65, "resuming": 0.65, "final": 0.85, "export": 0.3}  # a rank's own is a half
    assert all(added[name] < share * size for name, share in shares.items())
