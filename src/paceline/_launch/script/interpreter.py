"""Makes this process look as `python SCRIPT` or `python -m MODULE` would, and runs the script.

`runpy` would change `sys.argv[0]`, and take `__main__` away before the script's threads and exit
handlers are done with it.
"""

import builtins
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from paceline._protocol.errors import UsageError
from paceline._protocol.script import as_words, module_in


def run_as_main(script: str, arguments: list[str]) -> None:
    sys.orig_argv = [sys.executable, *as_words(script), *arguments]
    sys.argv = [as_words(script)[0], *arguments]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
    module = module_in(script)
    exec(_load_file(script, main) if module is None else _load_module(module, main), vars(main))


def _load_file(script: str, main: ModuleType) -> CodeType:
    path = os.path.join(Path.cwd(), script)  # noqa: PTH118 (Python does not tidy it either)
    if archive := pkgutil.get_importer(path):  # A folder or a zip file.
        sys.path.insert(0, path)
        return _load(archive.find_spec("__main__"), main, f"{script} has no __main__.py")
    _search_first(Path(path).resolve().parent)
    main.__file__ = path
    if path.endswith(".pyc"):
        main.__loader__ = compiled = SourcelessFileLoader("__main__", path)
        return _code(compiled, "__main__")
    main.__loader__ = SourceFileLoader("__main__", path)
    return compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)


def _load_module(name: str, main: ModuleType) -> CodeType:
    _search_first(Path.cwd())
    spec = _find(name)
    if spec and spec.submodule_search_locations is not None:
        spec = _find(name := f"{name}.__main__")
    code = _load(spec, main, f"there is no module {name} in {Path.cwd()}, and none is installed")
    sys.argv[0] = main.__file__ or sys.argv[0]
    return code


def _find(name: str) -> ModuleSpec | None:
    """Find a module. That runs its packages, and what they fail to import is the script's bug."""
    try:
        return importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    return None


def _load(spec: ModuleSpec | None, main: ModuleType, if_missing: str) -> CodeType:
    if spec is None:
        raise UsageError(if_missing)
    vars(main).update(
        __spec__=spec,
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=spec.loader,
        __package__=spec.parent,
    )
    return _code(spec.loader, spec.name)


def _code(loader: object, name: str) -> CodeType:
    code = loader.get_code(name) if hasattr(loader, "get_code") else None
    if not isinstance(code, CodeType):
        raise UsageError(f"cannot run the module {name}: it is not written in Python")
    return code


def _search_first(folder: Path) -> None:
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, str(folder))
