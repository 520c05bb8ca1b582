"""Forward hooks that stay behind when their module is copied or saved.

An EMA copy must not log as the original, and a saved model must load without Paceline. torch has
no hook that is left out of copies. Both go through `__reduce_ex__` of the module's tables of
hooks, so each table that holds one of ours is given a version of it which leaves ours out.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from paceline._protocol.errors import headline


class Hooks:
    """A set of such hooks, which are removed together."""

    def __init__(self) -> None:
        self._registered: list[tuple[RemovableHandle, list[Any]]] = []

    def before(self, module: nn.Module, hook: Callable[..., None]) -> None:
        # Through the base class, as a scripted module refuses to register hooks.
        handle = nn.Module.register_forward_pre_hook(module, hook)
        self._hide(handle, [module._forward_pre_hooks])

    def after(self, module: nn.Module, hook: Callable[..., None], *, always: bool = False) -> None:
        """Run the hook after each forward call, and with `always` even if that raises."""
        handle = nn.Module.register_forward_hook(module, hook, always_call=always)
        self._hide(handle, [module._forward_hooks, module._forward_hooks_always_called])

    def remove(self) -> None:
        for handle, tables in self._registered:
            handle.remove()
            for table in tables:
                hidden = vars(table)["__reduce_ex__"].keywords["hidden"]
                hidden.remove(handle.id)
                if not hidden:
                    del vars(table)["__reduce_ex__"]
        self._registered.clear()

    def _hide(self, handle: RemovableHandle, tables: list[Any]) -> None:
        for table in tables:
            reduce = vars(table).setdefault("__reduce_ex__", partial(_reduce, table, hidden=set()))
            reduce.keywords["hidden"].add(handle.id)
        self._registered.append((handle, tables))


def _reduce(table: dict[int, Any], protocol: int, *, hidden: set[int]) -> tuple[Any, ...]:
    others = [(key, hook) for key, hook in table.items() if key not in hidden]
    return OrderedDict, (), None, None, iter(others)


def describe(error: Exception) -> str:
    return ": ".join(filter(None, (type(error).__name__, headline(error))))


def warn_from_hook(text: str) -> None:
    """Warn but never raise, even where warnings are errors: this runs inside the training step."""
    try:
        warnings.warn(text, stacklevel=2)
    except Warning as warning:
        warnings.showwarning(warning, type(warning), __file__, 0)
