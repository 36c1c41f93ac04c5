"""Two published recipes train as they stand. The nightly tier has the others."""

from tests.support.checks.checkpoints.published_runs import lay_out, shown, trained


def test_opsd_on_maths(tmp_path):
    lay_out(tmp_path, "opsd_maths")
    result = trained(tmp_path, "opsd_maths", {"eval.max_new_tokens": 8, "eval.samples": 2})
    for student, teacher in shown(result):
        assert "Count on" in teacher and "Count on" not in student and "Thought" not in student + teacher
        assert student.count("one step at a time") == teacher.count("one step at a time") == 1
    assert {f"source/{name}/eval/mean@2" for name in ("aime24", "aime25", "hmmt25")} < result.evaluations[1].keys()
