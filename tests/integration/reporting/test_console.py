import logging
import sys

from opsd.reporting.console import set_up_console_logging
from tests.support.files import write_rows
from tests.support.ranks import run_ranks, write_config


def speak_as_another_rank():
    set_up_console_logging(is_main=False)
    logging.getLogger("opsd.any").warning("All ranks know.")
    logging.getLogger("opsd.any").warning("Only this one knows.", extra={"any_rank": True})
    sys.exit()


def test_other_ranks_print_only_what_they_alone_can_notice(tmp_path):
    assert run_ranks(tmp_path, [], prepare=speak_as_another_rank).output == "warning: Only this one knows.\n"


def encode_output_as_ascii():
    sys.stdout.reconfigure(encoding="ascii", errors="strict")


def test_output_that_its_encoding_cannot_hold_is_escaped(tmp_path, base):
    prepare = encode_output_as_ascii
    folder = tmp_path / "图"
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "图?", "answer": "a"}])
    config = write_config(folder, base | {"data.train": rows, "train.prompts_per_step": 1})
    for command in (
        ["train", "--config", config],
        ["check", "--config", config],
        ["report", str(folder / "run")],
        ["dashboard", "--dry-run", "--project", "图"],
    ):
        assert r"\u56fe" in run_ranks(tmp_path, command, prepare=prepare).succeeded().output
    assert "图?" in run_ranks(tmp_path, ["convert", rows], prepare=prepare).succeeded().output  # JSON is UTF-8
