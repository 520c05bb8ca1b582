"""The script's own outer optimizer and guards. They are code, so they stay with the workers."""

import math
import numbers
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from paceline._protocol.errors import UsageError

Outer = Callable[[Tensor, Tensor, dict[str, Tensor], float], object]
Guard = Callable[[Sequence[float], float], float | None]

_DRIFTS_KEPT = 32


@dataclass
class CustomCode:
    outer: Outer | None = None
    guards: Sequence[Guard] = ()
    _drifts: deque[float] = field(default_factory=lambda: deque(maxlen=_DRIFTS_KEPT))

    @property
    def outer_name(self) -> str | None:
        return getattr(self.outer, "__name__", type(self.outer).__name__) if self.outer else None

    @property
    def names(self) -> tuple[str, ...]:
        """What all workers must agree on."""
        return (f"outer={self.outer_name}",) if self.outer else ()

    def longest_window(self, drift: float | None, window_s: float | None) -> float | None:
        """What the guards allow, now that another round's drift is known."""
        if drift is None or window_s is None:
            return None
        self._drifts.append(drift)
        limits = [guard(tuple(self._drifts), window_s) for guard in self.guards]
        for limit in limits:
            if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) >= 0):
                raise UsageError(f"a guard returned {limit!r}, but must return seconds or None")
        return min((float(s) for s in limits if s is not None and s < math.inf), default=None)


def split_off(
    keywords: Mapping[str, object], flags: Mapping[str, str]
) -> tuple[dict[str, object], CustomCode]:
    """The settings that are plain values, and the rest. A flag wins over either."""
    plain, own = {**keywords, **flags}, CustomCode()
    if callable(outer := plain.get("outer")):
        for name in ("outer_lr", "outer_momentum"):
            if plain.get(name) is not None:
                raise UsageError(f"{name} has no meaning with an outer optimizer of your own")
        if plain.get("policy") == "sync":
            raise UsageError("policy sync takes a plain average, so outer cannot be your own")
        plain["outer"], own.outer = "momentum", outer
    guards = plain.get("guards")
    listed = [guards] if callable(guards) else guards
    if isinstance(listed, list | tuple):
        own.guards = [guard for guard in listed if callable(guard)]
        plain["guards"] = [guard for guard in listed if not callable(guard)]
    return plain, own
