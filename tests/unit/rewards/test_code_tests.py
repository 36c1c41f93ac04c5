"""The `code` reward, on real processes."""

import json

import pytest

from opsd.errors import UserError
from opsd.rewards import code_tests
from opsd.rewards.grader import Grader
from tests.support.files import write_rows
from tests.support.parts import make_config, read_examples
from tests.support.sandboxes import start_supervisors_with, without_system_call

SUMS = {"inputs": ["10 20\n", "1 2\n"], "outputs": ["30\n", "3\n"], "testtype": "stdin", "fn_name": "", "time_limit": 1}
PAIRS = {"inputs": ['[1, 2]\n"a b"'], "outputs": ['[3, "a b"]'], "testtype": "functional", "fn_name": "pair"}
CONFINING_CALLS = ["landlock_create_ruleset", "landlock_restrict_self", "seccomp"]


@pytest.fixture
def run(grade):
    def graded(*programs, tests=SUMS):
        replies = [f"So:\n```python\n{program}\n```\nIt prints:\n```\n3\n```" for program in programs]
        return grade(replies, {"tests": json.dumps(tests), "answer": "-"}, data__answer_match="code")

    return graded


def test_a_program_must_pass_every_test_and_is_told_the_shortest_that_it_fails(run):
    grades = run("print(sum(map(int, input().split())))", "print(3)", "print(4)", "x = 1\nx / 0", "def f(:")
    assert grades.correct == [True, False, False, False, False]
    assert grades.feedback[:4] == [
        "",
        "The program gave\n3\nand should have given\n30\nIts input was\n10 20",
        "The program gave\n4\nand should have given\n3\nIts input was\n1 2",
        "The program failed: ZeroDivisionError: division by zero, on line 2\nIts input was\n1 2",
    ]
    assert "SyntaxError" in grades.feedback[4]


def test_a_function_is_called_with_its_arguments_bare_or_as_a_method(run):
    grades = run(
        "def pair(values: List[int], text):\n    print('noise')\n    return sum(values), text",
        "class Solution:\n    def pair(self, values, text): return [sum(values), text]",
        "def pair(values, text): return [0, text]",
        "def other(): pass",
        "def pair(values, text): raise SystemExit(0)",
        tests=PAIRS,
    )
    assert grades.correct == [True, True, False, False, False]
    assert grades.feedback[2].endswith('should have given\n[3, "a b"]\nIts input was\n[1, 2], "a b"')
    assert "defines no function pair" in grades.feedback[3] and "(nothing)" in grades.feedback[4]


def test_a_reply_without_a_program_outside_its_thinking(grade):
    program = "```python\nprint(sum(map(int, input().split())))\n```"
    grades = grade(["3", f"<think>\n{program}</think>No.", program], {"tests": SUMS}, data__answer_match="code")
    assert grades.correct == [False, False, True] and "has no program" in grades.feedback[1]


def test_a_program_is_held_to_its_time_memory_and_output(run):
    grades = run("while True: pass", "import time; time.sleep(60)", "bytes(2**32)", "while True: print('a' * 2**20)")
    assert ["ran for more than 1 seconds" in each for each in grades.feedback[:2]] == [True, True]
    assert "MemoryError" in grades.feedback[2] and "File too large" in grades.feedback[3]


def test_a_program_finds_the_expected_output_neither_in_its_rows_file_nor_in_its_memory(run, tmp_path):
    tests = {"inputs": ['"found-input"'], "outputs": ['"found-output"'], "fn_name": "answer"}
    reads_the_rows = f"""
import json
def answer(text):
    return json.loads(json.loads(json.load(open({str(tmp_path / "rows.jsonl")!r}))["tests"])["outputs"][0])
"""
    searches_its_memory = """
import gc, os, re, sys
def answer(text):
    frames = [sys._getframe(depth).f_locals for depth in range(4)]
    held = repr([frames, gc.get_objects(), sys.argv, os.environ, os.listdir(), sys.stdin.read()])
    return sorted(set(re.findall("found-(in|out)put", held)))
"""
    grades = run(reads_the_rows, searches_its_memory, tests=tests)
    assert "PermissionError" in grades.feedback[0]
    assert grades.feedback[1].startswith('The program gave\n["in"]\n')


@pytest.mark.parametrize("missing_call", CONFINING_CALLS)
def test_without_confinement_the_grader_is_refused(tmp_path, monkeypatch, missing_call):
    start_supervisors_with(without_system_call(missing_call), tmp_path, monkeypatch)
    with pytest.raises(UserError, match=r"(?s)cannot confine programs here.*set reward\.already_sandboxed to true"):
        Grader(make_config({"reward.functions": ["exact", "code"]}))


def test_other_graders_and_a_job_that_is_in_a_sandbox_need_no_confinement(grade, tmp_path, monkeypatch):
    start_supervisors_with("".join(map(without_system_call, CONFINING_CALLS)), tmp_path, monkeypatch)
    assert grade(["A"]).correct == [True]

    replies = ["```python\nprint(sum(map(int, input().split())))\n```", "```python\nprint(3)\n```"]
    grades = grade(replies, {"tests": SUMS}, data__answer_match="code", reward__already_sandboxed=True)
    assert grades.correct == [True, False]


def test_a_sandbox_that_fails_later_stops_the_run_and_marks_nothing_wrong(run, tmp_path, monkeypatch):
    fails_after_the_trial = f"""
import pathlib, landlockpy
restrict = landlockpy.Ruleset.restrict
def restrict_once(rules):
    pathlib.Path({str(tmp_path / "tried")!r}).touch(exist_ok=False)
    restrict(rules)
landlockpy.Ruleset.restrict = restrict_once
"""
    start_supervisors_with(fails_after_the_trial, tmp_path, monkeypatch)
    with pytest.raises(UserError, match=r"line 1.*Python did not start in the sandbox: FileExistsError"):
        run("print(3)")


def test_a_row_without_tests_is_refused(grade):
    with pytest.raises(UserError, match="the row needs `tests`"):
        grade(["a"], {"tests": None}, data__answer_match="code")


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("-", "Invalid JSON"),
        ({"inputs": [], "outputs": []}, "inputs List should have at least 1 item"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 inputs and 1 outputs"),
        (PAIRS | {"outputs": ["a b"]}, "Expecting value"),
    ],
)
def test_tests_that_cannot_be_run_are_refused(tmp_path, tests, cause):
    (example,) = read_examples(write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "tests": tests}]))
    with pytest.raises(UserError, match=cause):
        code_tests.tests_of(example)
