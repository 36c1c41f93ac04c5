"""Runs the example with which a how-to page opens, as it is written, with tiny models in place of its own.

The example is every code block under the page's first `##` heading. A block is a file if the text before it ends with
the file's name in backticks and a colon. The lines of a `bash` block are commands, and other blocks show output.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

from tests.support.files import REPOSITORY
from tests.support.ranks import run_ranks

_BLOCK = re.compile(r"(?:`(?P<file>[\w./-]+\.\w+)`:\n\n)?```(?P<language>\w+)\n(?P<text>.*?)```\n", re.DOTALL)


@dataclass(frozen=True)
class Example:
    files: dict[str, str]
    commands: list[str]


def example_of(page, replacements=None):
    """Read the example of `docs/PAGE.md`. `replacements` maps text in it, such as a model's name, to other text."""
    sections = re.split(r"^## ", (REPOSITORY / f"docs/{page}.md").read_text(), flags=re.MULTILINE)
    assert "```" not in sections[0], f"{page}.md has a code block before its example"
    section = sections[1]
    for published, substitute in (replacements or {}).items():
        assert published in section, f"the example of {page}.md does not have {published}"
        section = section.replace(published, str(substitute))

    files = {}
    commands = []
    for block in _BLOCK.finditer(section):
        if block["file"]:
            files[block["file"]] = block["text"]
        elif block["language"] == "bash":
            commands += block["text"].replace("\\\n", " ").splitlines()
    return Example(files, commands)


def run_example(page, folder, replacements=None):
    """Write the example's files into `folder`, run its commands there, and return what each of them printed."""
    example = example_of(page, replacements)
    assert example.commands, f"the example of {page}.md has no command"
    for name, text in example.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return [run_command(command, folder) for command in example.commands]


def run_command(command, folder):
    """Run one line of a page in `folder`, and return what it printed. `$OPSD` is the checkout."""
    program, *arguments = shlex.split(command, comments=True)
    arguments = [argument.replace("$OPSD", str(REPOSITORY)) for argument in arguments]
    # A forked process has torch imported already, which saves ten seconds a command.
    if program == "opsd":
        return run_ranks(folder, arguments, prepare=partial(os.chdir, folder)).succeeded().output
    if program == "python" and arguments[0].endswith(".py"):
        return run_ranks(folder, None, prepare=partial(_run_script, folder, arguments)).succeeded().output

    environment = os.environ | {"OPSD": str(REPOSITORY)}
    result = subprocess.run(
        ["bash", "-c", command], cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def _run_script(folder, arguments):
    os.chdir(folder)
    sys.argv = arguments
    sys.path.insert(0, str(folder))
    runpy.run_path(arguments[0], run_name="__main__")
