"""The Landlock rules that list the files which a confined program may open. The kernel refuses all others."""

import importlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from landlockpy import AccessFS, Ruleset

_READ_FOLDER = AccessFS.READ_FILE | AccessFS.READ_DIR
_EDIT_FILE = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
_EDIT_FOLDER = (
    _READ_FOLDER
    | _EDIT_FILE
    | AccessFS.MAKE_REG
    | AccessFS.MAKE_DIR
    | AccessFS.REMOVE_FILE
    | AccessFS.REMOVE_DIR
    | AccessFS.REFER
)
_SYSTEM_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/share/zoneinfo")
_SYSTEM_FILES = ("/etc/ld.so.cache", "/dev/urandom", "/dev/zero")
# The standard library's modules that link to third-party libraries, which Spack and Nix keep in separate folders.
_LINKED_MODULES = ("_bz2", "_ctypes", "_decimal", "_hashlib", "_lzma", "_sqlite3", "_ssl", "_uuid", "pyexpat", "zlib")


def file_rules(scratch: Path, streams: Iterable[Path]) -> Ruleset:
    """Build Landlock rules that let a process run this interpreter and read its libraries, and little else.

    The process may write only to the folder `scratch`, the files `streams` and the null device.
    """
    rules = Ruleset()
    for folder in filter(os.path.isdir, _library_folders()):
        rules.allow_path(folder, _READ_FOLDER)
    for file in filter(os.path.exists, _library_files()):
        rules.allow_path(file, AccessFS.READ_FILE)
    for file in _loaded_binaries():
        rules.allow_path(file, AccessFS.READ_FILE | AccessFS.EXECUTE)
    for file in (Path(os.devnull), *streams):
        rules.allow_path(file, _EDIT_FILE)
    rules.allow_path(scratch, _EDIT_FOLDER)
    return rules


def _library_folders() -> list[str]:
    """Return the folders of the standard library, of installed packages and of the system's libraries.

    Neither `sys.prefix` nor `sys.path` is safe to allow. A user's project can lie under the first, and an editable
    install puts it on the second.
    """
    folders = [
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("platstdlib", vars={"platbase": sys.base_exec_prefix}),
        *site.getsitepackages(),
        *_SYSTEM_FOLDERS,
    ]
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return folders


def _library_files() -> list[Path]:
    """Return single files that the interpreter or its packages read, from folders that must not be readable whole."""
    files = [
        Path(sys.prefix, "pyvenv.cfg"),
        Path(sysconfig.get_path("stdlib"), "sitecustomize.py"),  # on Debian, a link into /etc
        *map(Path, _SYSTEM_FILES),
    ]
    folders = [f"{sys.base_prefix}/lib", "/usr/local/lib", *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    for folder in filter(os.path.isabs, folders):
        for pattern in ("*.so", "*.so.[0-9]*"):
            files += filter(os.path.isfile, Path(folder).glob(pattern))
    return files


def _loaded_binaries() -> set[Path]:
    """Return the interpreter, its dynamic loader, and the shared libraries that the standard library needs.

    They are found by importing the modules that link to libraries, and listing this process's executable mappings.
    """
    for name in _LINKED_MODULES:
        with suppress(ImportError):  # Python can be built without any of them
            importlib.import_module(name)
    binaries = {Path(sys.executable)}
    for line in Path("/proc/self/maps").read_text().splitlines():
        _, permissions, *_, name = line.split(maxsplit=5)
        if "x" in permissions and name.startswith("/") and Path(name).is_file():
            binaries.add(Path(name))
    return binaries
