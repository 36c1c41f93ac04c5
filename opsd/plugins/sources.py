"""Import of a plug-in's module from its current files, even if the process has already imported an older version."""

import ast
import hashlib
import importlib
import importlib.util
import logging
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

log = logging.getLogger(__name__)

_STAMP = "__opsd_sources__"  # an attribute set on modules, with the digests of the files that they were run from
_CLOCK_SECONDS = 1  # the possible error in a process's reported start time


@dataclass(frozen=True)
class _Source:
    """One of the user's Python files."""

    path: Path
    digest: str
    imports: frozenset[str]  # the names that it may import


def module_of(import_path: str) -> str:
    """Return the module of `module:name` or `module.name`."""
    return import_path.rpartition(":" if ":" in import_path else ".")[0]


def import_current(name: str) -> ModuleType:
    """Import a module, after reloading any of the user's modules behind it whose files have been edited.

    Each of those modules is stamped with its files' digests, so that the next call can tell whether it is stale.
    """
    importlib.invalidate_caches()  # a notebook may have just written the file
    sources = _find_user_sources(name)
    stamps = {module: _transitive_digests(module, sources) for module in sources}
    for module, stamp in stamps.items():
        loaded = sys.modules.get(module)
        if loaded is not None and _is_stale(loaded, stamp, sources):
            log.info(f"{sources[module].path} is run again, since it or a file that it imports may have changed.")
            _reload(loaded)
    imported = importlib.import_module(name)
    for module in stamps.keys() & sys.modules.keys():
        setattr(sys.modules[module], _STAMP, stamps[module])
    return imported


def imported_sources(import_path: str) -> dict[str, str]:
    """Return the digests of the user's files behind a loaded plug-in, by module, as they were when it was imported."""
    return getattr(sys.modules.get(module_of(import_path)), _STAMP, {})


def _find_user_sources(name: str) -> dict[str, _Source]:
    """Find a module's file, and the files that it imports from the same folder, by module and dependencies first.

    Installed libraries are left out. They are too many to read, and few of them can run twice in one process.
    """
    root = _root_of(name)
    sources: dict[str, _Source] = {}
    visited: set[str] = set()

    def visit(module: str) -> None:
        """Add a module to `sources`, after its package and everything that it imports."""
        if not module or module in visited:
            return
        visited.add(module)
        spec = _find_spec(module) if _root_of(module) == root else None
        if spec is None:
            return
        visit(module.rpartition(".")[0])  # importing it runs its package first
        if spec.origin and spec.origin.endswith(".py"):
            text = Path(spec.origin).read_bytes()
            imports = frozenset(_imported_names(text, spec.parent or ""))
            for imported in sorted(imports):
                visit(imported)
            sources[module] = _Source(Path(spec.origin), hashlib.sha256(text).hexdigest(), imports)

    if root is not None:
        visit(name)
    return sources


def _root_of(module: str) -> Path | None:
    """Return the folder from which a module's top-level package is imported.

    Return None if it is not found, or is an installed library, the standard library, opsd or the main script.
    """
    package = module.partition(".")[0]
    if package in ("__main__", "opsd"):
        return None
    spec = _find_spec(package)
    if spec is None:
        return None
    module_file = spec.origin if spec.has_location else None
    location = next(iter(spec.submodule_search_locations or ()), module_file)
    if location is None:
        return None
    root = Path(location).resolve().parent
    is_installed = "site-packages" in root.parts or "dist-packages" in root.parts
    is_standard = root.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return None if is_installed or is_standard else root


def _find_spec(module: str) -> ModuleSpec | None:
    """Return a module's import spec, or None, without running the module or its packages."""
    package, _, name = module.rpartition(".")
    if not package:
        with suppress(ValueError):  # it was made in memory
            return importlib.util.find_spec(module)
        return None
    parent = _find_spec(package)
    if parent is None or not parent.submodule_search_locations:
        return None
    spec = PathFinder.find_spec(name, list(parent.submodule_search_locations))
    if spec is not None:
        spec.name = module
    return spec


def _imported_names(text: bytes, package: str) -> Iterator[str]:
    """Yield the absolute names that a file's import statements mention, inside functions too.

    `from a import b` yields both `a` and `a.b`, so some of the names may not be modules.
    """
    try:
        tree = ast.parse(text)
    except SyntaxError:  # importing the file will report it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield origin
                yield from (f"{origin}.{alias.name}" for alias in node.names)


def _transitive_digests(module: str, sources: dict[str, _Source]) -> dict[str, str]:
    """Return the digests of a module's file and of all the user's files that it imports, directly or not."""
    digests: dict[str, str] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name in sources and name not in digests:
            digests[name] = sources[name].digest
            pending += sorted(sources[name].imports)
    return digests


def _is_stale(module: ModuleType, stamp: dict[str, str], sources: dict[str, _Source]) -> bool:
    """Return whether a loaded module may have been run from other files than those whose digests are in `stamp`."""
    if _STAMP in vars(module):
        return getattr(module, _STAMP) != stamp
    import psutil  # `import opsd` loads no library

    # The user imported it at some unknown time, so only files that are older than the process are surely the same.
    started = psutil.Process().create_time() - _CLOCK_SECONDS
    return any(sources[name].path.stat().st_ctime > started for name in stamp)


def _reload(module: ModuleType) -> None:
    """Reload a module, and drop the names that its file no longer defines. If that fails, restore the old names."""
    namespace = vars(module)
    old_namespace = dict(namespace)
    # Python trusts its compiled copy after an edit that keeps the file's size and falls in the same second.
    with suppress(OSError):
        Path(importlib.util.cache_from_source(str(module.__file__))).unlink()
    for name, value in old_namespace.items():
        is_submodule = sys.modules.get(f"{module.__name__}.{name}") is value
        if not name.startswith("__") and not is_submodule:
            del namespace[name]
    try:
        importlib.reload(module)
    except BaseException:
        namespace.update(old_namespace)
        raise
