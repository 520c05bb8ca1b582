"""Structs as JSON values, for the files of a run."""

import math
from typing import Any

import msgspec


def jsonable(value: object) -> Any:
    """JSON has no NaN or infinity. They become text, which msgspec reads with `strict=False`."""
    return _spell_out(msgspec.to_builtins(value))


def _spell_out(value: object) -> object:
    if isinstance(value, dict):
        return {key: _spell_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
