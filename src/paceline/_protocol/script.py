"""What a run runs, as one string: a file's path, or "-m NAME" for a module."""

MODULE_FLAG = "-m"

_PREFIX = f"{MODULE_FLAG} "


def from_module(name: str) -> str:
    return _PREFIX + name


def module_in(script: str) -> str | None:
    return script.removeprefix(_PREFIX) if script.startswith(_PREFIX) else None


def as_words(script: str) -> list[str]:
    """As it would follow `python` on a command line."""
    module = module_in(script)
    return [script] if module is None else [MODULE_FLAG, module]
