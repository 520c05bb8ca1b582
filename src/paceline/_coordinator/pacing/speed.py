"""How fast one worker delivers steps."""

from dataclasses import dataclass

_DECAY = 0.5  # Weight left to the past after each window.
_JUMP = 2.0  # A change by this factor is a new speed, and not noise.
_MAX_PROBE_GAP = 256


@dataclass
class Speed:
    hint: float = 1.0
    warm: bool = False
    late_streak: int = 0  # Windows in a row that were rolled back for being late.
    _steps: float = 0.0
    _seconds: float = 0.0
    _rounds_unused: int = 0
    _probe_gap: int = 1

    @property
    def step_s(self) -> float | None:
        return self._seconds / self._steps if self._steps else None

    @property
    def due_a_probe(self) -> bool:
        """A worker that is dealt nothing is never measured again, so now and then it gets a step
        that it has not earned."""
        return not self.warm or self._rounds_unused >= self._probe_gap

    def measured(self, steps: int, step_s: float, *, warm: bool) -> None:
        step_s = max(step_s, 1e-6)
        before = self.step_s
        if not self.warm or before is None or not 1 / _JUMP < step_s / before < _JUMP:
            self._steps = self._seconds = 0.0
        self._steps = _DECAY * self._steps + steps
        self._seconds = _DECAY * self._seconds + steps * step_s
        self.warm = warm
        self._probe_gap = min(2 * self._probe_gap, _MAX_PROBE_GAP) if self._rounds_unused else 1
        self._rounds_unused = 0

    def unused(self) -> None:
        self._rounds_unused += 1
