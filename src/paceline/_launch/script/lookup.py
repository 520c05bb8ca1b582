"""Checks that a worker would find its script, without importing any of it."""

import contextlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from paceline._protocol.script import module_in


def title(script: str) -> str:
    module = module_in(script)
    return f"script {script}" if module is None else f"module {module}"


def why_not_runnable(script: str, home: Path) -> str | None:
    """Why Python could not run it from `home`, if that is sure."""
    if (module := module_in(script)) is not None:
        return _why_no_module(module, home)
    path = home / script
    try:
        (path / "__main__.py" if (path / "__main__.py").is_file() else path).open("rb").close()
    except OSError as error:
        return error.strerror
    return None


def _why_no_module(module: str, home: Path) -> str | None:
    top, *below = parts = module.split(".")
    if not all(parts) or "/" in module:
        return "-m takes a dotted name, as in package.train; give a file without -m"
    spec, found = _top_level(top, home), top
    if spec is None:
        return f"there is no {top} in {home}, and none is installed{_hint(parts)}"
    for part in below:
        if spec.submodule_search_locations is None:
            return f"{found} is not a package{_hint(parts)}"
        if _moves_its_modules(spec):
            return None
        if (spec := PathFinder.find_spec(part, list(spec.submodule_search_locations))) is None:
            return f"the package {found} has no {part}{_hint(parts)}"
        found += f".{part}"
    if spec.submodule_search_locations is None or _moves_its_modules(spec):
        return None
    if PathFinder.find_spec("__main__", list(spec.submodule_search_locations)) is None:
        return "it is a package with no __main__.py; name one of its modules"
    return None


def _top_level(name: str, home: Path) -> ModuleSpec | None:
    """Ask every finder, since an editable install may have one of its own."""
    for finder in sys.meta_path:
        path = [str(home), *sys.path] if finder is PathFinder else None
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
            return spec
    return None


def _moves_its_modules(package: ModuleSpec) -> bool:
    """Whether it sets `__path__`, so that only running it would show where they are."""
    with contextlib.suppress(OSError):
        return package.origin is not None and b"__path__" in Path(package.origin).read_bytes()
    return False


def _hint(parts: list[str]) -> str:
    return "; after -m, leave out the .py" if parts[-1] == "py" else ""
