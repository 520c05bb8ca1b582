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
    """The functions that a script gave as `outer` and `guards`."""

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


def custom_code(settings: Mapping[str, object]) -> CustomCode:
    """The functions among the settings, which `parse_settings` passes over."""
    outer, guards = settings.get("outer"), settings.get("guards")
    listed = guards if isinstance(guards, list | tuple) else [guards]
    return CustomCode(outer if callable(outer) else None, [g for g in listed if callable(g)])
