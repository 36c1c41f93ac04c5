"""The manual says what the code does."""

import re
import shlex
import subprocess
import sys

import pytest
import yaml

import opsd
from opsd.commands.parser import build_parser
from opsd.config.keys import FIELDS, generic_key
from opsd.config.loading import build_config, load_config
from opsd.config.other_trainers import counterparts_by_key
from scripts import draw_speed, write_settings
from tests.support.files import REPOSITORY
from tests.support.how_to import example_of

PAGES = {path: path.read_text() for path in (*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/*.md")))}
COMMANDS = "train check plan probe eval grade convert export chat report compare dashboard".split()  # noqa: SIM905


def blocks(language):
    found = (
        (path, block) for path, text in PAGES.items() for block in re.findall(f"```{language}\n(.*?)```", text, re.S)
    )
    return [pytest.param(block, id=f"{path.name} {number}") for number, (path, block) in enumerate(found)]


def test_the_settings_page_is_what_the_classes_give():
    page = write_settings.PAGE.read_text()
    assert page == write_settings.reference(), "run python -m scripts.write_settings"
    assert write_settings.SWITCHING.read_text() == write_settings.switching(), "run python -m scripts.write_settings"
    listed = set(re.findall(r"^\| `([\w.]+)`", page, re.MULTILINE))
    assert listed == {key for key in FIELDS if "." in key and not key.startswith(("data.eval.", "eval.retain."))} | {
        "output_dir",
        "seed",
        "teachers",
        "callbacks",
    }


@pytest.mark.parametrize("block", blocks("yaml"))
def test_every_example_config_loads(block):
    settings = yaml.safe_load(block)
    required = {"student.model": "model", "data.train": "rows.jsonl"}
    absent = {
        key: value for key, value in required.items() if key.split(".")[1] not in settings.get(key.split(".")[0], {})
    }
    assert build_config(settings, absent).model_fields_set >= settings.keys()


def test_every_example_command_parses_and_its_settings_load():
    lines = [line for block in blocks("bash") for line in block.values[0].replace("\\\n", " ").splitlines()]
    found = [re.search(r"(?:^|-m )opsd (.*)|train\.(?:py|sbatch) (.*)", line) for line in lines]
    commands = [shlex.split(each[1] or f"train {each[2]}", comments=True) for each in found if each]
    assert {words[0] for words in commands} == set(COMMANDS)
    for words in commands:
        options, overrides = build_parser().parse_known_args(
            words[: min(map(words.index, {">", "|"} & {*words}), default=None)]
        )
        overrides = overrides[1:] if words[0] in ("grade", "chat") else overrides  # the file or model comes first
        takes_settings = "config" in options or words[0] == "chat"
        assert load_config("opsd.yaml", overrides) if takes_settings else not overrides, words


def test_every_setting_that_a_page_names_exists():
    sections = "|".join({key.partition(".")[0] for key in FIELDS if "." in key})
    by_page = {path: set(re.findall(rf"`((?:{sections})\.[a-z_.]+)[`:]", text)) for path, text in PAGES.items()}
    by_page[REPOSITORY / "docs/switching.md"] -= counterparts_by_key().keys()
    named = set().union(*by_page.values())
    files = {key for key in named if key.endswith((".py", ".sh", ".sbatch", ".json", ".jsonl", ".pt"))}
    assert len(named) > 100 and {generic_key(key) for key in named - files} - FIELDS.keys() == set()


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall("^#+ (.*)", PAGES[target], re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                    page.name
                )


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_describes_the_command_and_imports_nothing_heavy(command):
    asked = [sys.executable, "-X", "importtime", "-m", "opsd", *command.split(), "--help"]
    result = subprocess.run(asked, capture_output=True, text=True, timeout=60, check=True)
    assert result.stdout.startswith(f"usage: opsd {command}") and len(result.stdout.splitlines()) > 6
    assert not re.search(r"\| +(torch|transformers|wandb|pydantic|numpy)$", result.stderr, re.MULTILINE)


def test_every_file_of_the_project_that_a_page_names_exists():
    paths = re.findall(r"(?<![\w/])(?:examples|opsd|scripts|tests)/[\w/.-]*\w", "\n".join(PAGES.values()))
    in_the_users_cache = {"opsd/media"}
    assert len(paths) > 20 and {path for path in paths if not (REPOSITORY / path).exists()} == in_the_users_cache


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^\.\. auto\w+:: [\w.]*\.(\w+)", PAGES[REPOSITORY / "docs/api.md"], re.MULTILINE)
    assert sorted(listed) == sorted(opsd.__all__) and all(getattr(opsd, name) for name in listed)


def test_every_how_to_page_opens_with_an_example_that_has_a_test():
    section = PAGES[REPOSITORY / "docs/index.md"].partition("## How to")[2].partition("\n## ")[0]
    pages = re.findall(r"\]\((\w+)\.md\)", section)
    tests = "".join(path.read_text() for path in REPOSITORY.glob("tests/*/manual/test_*.py"))
    assert len(pages) > 10
    for page in pages:
        assert example_of(page).commands and f"def test_{page}(" in tests, page


def test_the_picture_of_the_speed_has_the_tables_figures():
    picture = draw_speed.PICTURE.read_text()
    for timing in draw_speed.read_timings():
        assert f">{timing.caption}<" in picture, "run python -m scripts.draw_speed"
