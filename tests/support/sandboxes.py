"""Lets a sandbox's supervisor meet another kernel than this machine's."""

# Linux 5.13 to 5.18. The kernel enforces only what a ruleset asks of it, so this is that version's Landlock.
FIRST_LANDLOCK = """
import landlockpy._syscall
landlockpy._syscall.abi_version = lambda: 1
"""


def without_system_call(name):
    return f"""
import errno, seccompy
rules = seccompy.Filter()
rules.errno({name!r}, errno.ENOSYS)
rules.load()
"""


def start_supervisors_with(code, folder, monkeypatch):
    """Have each new supervisor run `code` first. It takes the job's search path, which programs do not."""
    (folder / "startup").mkdir()
    (folder / "startup/sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(folder / "startup")
