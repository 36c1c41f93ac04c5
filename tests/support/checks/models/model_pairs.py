"""A tiny student with a teacher and rows, and the checks of their training step against the float64 oracle."""

from dataclasses import dataclass, replace
from pathlib import Path

from opsd.models.families import FAMILIES
from opsd.models.families.generic import GenericVision
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.families import BUILDERS
from tests.support.files import read_rows, write_rows, write_rows_for
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.oracle import oracle_step
from tests.support.ranks import train

# Two samples are the fewest that share a prompt.
FEW_TOKENS = {"rollout.samples_per_prompt": 2, "rollout.max_new_tokens": 4}
TRAINED_TOWER = {"student.freeze": []}


@dataclass(frozen=True)
class Pair:
    student: str
    teacher: str
    rows: str
    tower: tuple[str, ...] = ()  # parts of the names of the student's vision weights

    @property
    def settings(self):
        return {"student.model": self.student, "teacher.model": self.teacher, "data.train": self.rows}


def build_pair(folder, student_type, teacher_type=None, media=None):
    """Build two models of `BUILDERS`, by default of one family, and rows with all the media that the student takes."""
    build_student, tower = BUILDERS[student_type]
    build_teacher, _ = BUILDERS[teacher_type or student_type]
    return Pair(
        student=build_student(folder / "student", stop_ids=MANY_STOP_IDS),
        teacher=build_teacher(folder / "teacher", seed=1, stop_ids=MANY_STOP_IDS),
        rows=write_rows_for(media or FAMILIES.get(student_type, GenericVision).modalities, folder),
        tower=tower,
    )


def train_one_step(folder, pair, settings, ranks):
    """Take a step whose gradient can be read back from the final weights."""
    return train(folder, settings | REVEALING_STEP | pair.settings, ranks).succeeded()


def assert_trains_as_the_oracle(folder, pair, settings, ranks=1):
    """Check one step's metrics and gradients, and return the run."""
    result = train_one_step(folder, pair, settings, ranks)
    expected = oracle_step(pair.student, pair.teacher, pair.rows, result.rollouts)
    trains_tower = settings.get("student.freeze") == []
    assert_step_matches(result, pair.student, expected, frozen=() if trains_tower else pair.tower)
    return result


def assert_unlike_ranks_stay_in_step(folder, pair, settings, second_rank_has):
    """Train the tower on two ranks, of which the first has a row with media, and the second "text" or "nothing"."""
    mixed_rows = read_rows(pair.rows)
    rows = {"nothing": [mixed_rows[3]], "text": [mixed_rows[3], mixed_rows[1]]}[second_rank_has]
    path = write_rows(Path(pair.rows).with_name(f"media-and-{second_rank_has}.jsonl"), rows)
    settings = settings | TRAINED_TOWER | {"train.prompts_per_step": len(rows)}
    return assert_trains_as_the_oracle(folder, replace(pair, rows=path), settings, ranks=2)


def assert_a_text_teacher_needs_rows_without_images(folder, pair, settings, ranks):
    """Check that the rows are refused as they are, and train as the oracle does once the teacher gets only text."""
    refusal = train(folder, settings | pair.settings)
    refusal.refused("rows.jsonl, line 1", "teacher's model", "takes no images", "teacher_images")
    described = {"teacher_images": [], "teacher_prompt": "A red bar."}
    write_rows(pair.rows, [row | described for row in read_rows(pair.rows)])
    assert_trains_as_the_oracle(folder, pair, settings, ranks)
