"""Shares each call of `evaluate` among the workers that make it."""

import math
from collections import deque
from dataclasses import dataclass, field

from paceline._coordinator.cohort.roster import Member
from paceline._coordinator.run_state import RunState
from paceline._protocol.messages import EvalChunk, EvalRequest, EvalResult
from paceline._protocol.sums import Metrics, Sums, add_sums, rolled_up

_PATIENCE_S = 2.0  # Then an idle caller does a chunk that another still has out.
_RESULTS_KEPT = 256


@dataclass
class _Evaluation:
    """One call of `evaluate` that is under way."""

    size: int
    dealt: int = 0  # Positions below this have been given out.
    returned: deque[EvalChunk] = field(default_factory=deque)
    out: dict[Member, EvalChunk] = field(default_factory=dict)
    sums: dict[int, Sums] = field(default_factory=dict)  # By each chunk's start.
    idle: dict[Member, tuple[float, int]] = field(default_factory=dict)  # Since, and batch size.

    def unfinished(self) -> list[EvalChunk]:
        return [chunk for chunk in self.out.values() if chunk.start not in self.sums]


class Evaluations:
    """Deals shrinking chunks to the workers that call `evaluate`, and waits for no others."""

    def __init__(self, run: RunState) -> None:
        self._out, self._roster = run.out, run.roster
        # Workers that hold different commits must not mix their numbers.
        self._running: dict[tuple[str, int], _Evaluation] = {}
        self._results: dict[str, Metrics] = {}

    def request(self, member: Member, request: EvalRequest) -> None:
        member.transition("evaluate")
        name = (request.key, member.progress.commit if member.progress else 0)
        if name not in self._running and request.key in self._results:
            self._answer(member, self._results[request.key])
            return
        evaluation = self._running.setdefault(name, _Evaluation(request.size))
        chunk = evaluation.out.pop(member, None)
        if chunk and chunk.start == request.done:
            evaluation.sums.setdefault(chunk.start, request.sums)
        elif chunk:
            evaluation.returned.append(chunk)
        evaluation.idle[member] = self._out.now, request.batch_size
        self._serve(name)

    def lost(self, member: Member) -> None:
        for name, evaluation in list(self._running.items()):
            evaluation.idle.pop(member, None)
            if chunk := evaluation.out.pop(member, None):
                evaluation.returned.append(chunk)
            self._serve(name)

    def tick(self) -> None:
        for name in list(self._running):
            self._serve(name)

    def _serve(self, name: tuple[str, int]) -> None:
        evaluation = self._running[name]
        for member in list(evaluation.idle):
            if chunk := self._next_chunk(evaluation, member):
                del evaluation.idle[member]
                evaluation.out[member] = chunk
                self._out.send(member.link, chunk)
        if evaluation.unfinished():
            return
        del self._running[name]
        if evaluation.idle:
            result = rolled_up(add_sums(*(sums for _, sums in sorted(evaluation.sums.items()))))
            self._results[name[0]] = result
            if len(self._results) > _RESULTS_KEPT:
                del self._results[next(iter(self._results))]
            for member in evaluation.idle:
                self._answer(member, result)

    def _next_chunk(self, evaluation: _Evaluation, member: Member) -> EvalChunk | None:
        (since, batch_size), start = evaluation.idle[member], evaluation.dealt
        while evaluation.returned:
            chunk = evaluation.returned.popleft()
            if chunk.start not in evaluation.sums:
                return chunk
        if left := evaluation.size - start:
            batches = math.ceil(left * self._portion(member) / batch_size)
            evaluation.dealt += min(left, batches * batch_size)
            return EvalChunk(start, evaluation.dealt)
        if self._out.now > since + _PATIENCE_S:
            unfinished = evaluation.unfinished()
            return min(unfinished, key=unfinished.count, default=None)
        return None

    def _portion(self, member: Member) -> float:
        """Half of the member's share by speed, which leaves room to correct for a wrong guess."""
        if len(self._roster) == 1:
            return 1.0
        rates = {other: rate for other in self._roster if (rate := other.rate)}
        if len(rates) < len(self._roster):
            return 0.5 / len(self._roster)
        return 0.5 * rates[member] / sum(rates.values())

    def _answer(self, member: Member, result: Metrics) -> None:
        member.transition("evaluated")
        self._out.send(member.link, EvalResult(result))
