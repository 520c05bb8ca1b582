"""How many steps each worker should do in the next window."""

import heapq
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from paceline._coordinator.pacing.tuner import FIRST_WINDOW_STEPS
from paceline._coordinator.roster import Member
from paceline._protocol.settings import Settings

_SLACK = 1.5  # A lease covers this many windows, in case its worker speeds up.
_STRETCH = 1.25  # A window may run this much over, to finish an epoch.
_ALONE_WINDOW_S = 1.0  # A lone worker cannot drift, so its windows only pace the records.

Steps = dict[int, int]  # By rank.


@dataclass(frozen=True)
class Plan:
    expected: Steps
    limit: Steps  # The most that a worker may do.
    lease: Steps  # The limit, and what its loader may prefetch for later.
    expected_s: float | None  # None while no speed is known.
    deadline_s: float | None = None
    lead: Steps = field(default_factory=dict)  # What may follow while the window is exchanged.


def plan(
    members: Sequence[Member], left: int, window_s: float | None, settings: Settings, *, done: int
) -> Plan:
    """Plan a window, with `left` positions to go in the epoch, and `done` steps behind."""
    if settings.policy == "sync":
        return _one_step_each(members, left)
    step_s, measured = _step_times(members)
    anchor_s = max(step_s.values())
    anchor_steps = FIRST_WINDOW_STEPS
    if measured and window_s:
        anchor_steps = max(1, round(window_s / anchor_s))
    if measured and len(members) == 1:
        # They grow to that length, so that a run of a few seconds has a curve too.
        anchor_steps = max(anchor_steps, min(done // 4, math.ceil(_ALONE_WINDOW_S / anchor_s)))
    if measured and not settings.lockstep:
        return _timed(members, step_s, anchor_steps * anchor_s, left)

    if settings.shares:
        step_s = {m.rank: m.effective_batch / settings.shares[m.rank] for m in members}
    most = math.inf if settings.max_lead is None else anchor_steps + settings.max_lead
    anchor_s = max(step_s.values())
    quotas = {rank: min(anchor_steps * anchor_s / s, most) for rank, s in step_s.items()}
    total = sum(quotas.values())
    steps_left = math.ceil(round(left * total / _positions(members, quotas), 6))
    steps = apportion(min(steps_left, round(total)), quotas)
    return Plan(steps, steps, _with_lookahead(members, steps, left), expected_s=None)


def plan_with_leads(
    members: Sequence[Member],
    left: int,
    window_s: float | None,
    settings: Settings,
    *,
    done: int,
    leading: Steps,
    exchange_s: float,
) -> Plan:
    """For `async`. `leading` is the most that each may have done during the last exchange, which
    took `exchange_s`. Those steps open its window, and the rest is planned as ever."""
    step_s, measured = _step_times(members)
    led = {rank: leading.get(rank, 0) for rank in step_s}
    rest = max(0, left - int(_positions(members, led)))
    if not measured:
        return plan(members, left, window_s, settings, done=done)
    nothing = dict.fromkeys(step_s, 0)
    base = Plan(nothing, nothing, nothing, 0.0, 0.0)
    base = plan(members, rest, window_s, settings, done=done) if rest else base
    assert base.expected_s is not None and base.deadline_s is not None
    lease = {rank: led[rank] + base.lease[rank] for rank in led}
    spare = left - _positions(members, lease)
    if spare <= 0 and base.lease == base.expected:
        # This window ends the epoch, so it includes whatever of the leads is still to do.
        undone_s = max(0.0, max(led[rank] * step_s[rank] for rank in led) - exchange_s)
        times_s = base.expected_s + undone_s, base.deadline_s + _STRETCH * undone_s
        return Plan(lease, lease, lease, *times_s)
    # Enough to cover an exchange like the last, but never more than the window itself.
    lead = {
        rank: min(base.expected[rank], round(_SLACK * exchange_s / step_s[rank])) for rank in led
    }
    if _positions(members, lead) <= spare:
        lease = {rank: lease[rank] + lead[rank] for rank in lease}
    expected = {rank: led[rank] + base.expected[rank] for rank in led}
    return replace(base, expected=expected, limit=lease, lease=lease, lead=lead)


def apportion(total: int, weights: Mapping[int, float]) -> Steps:
    """Split `total` in proportion to `weights`, by largest remainder."""
    scale = total / sum(weights.values())
    steps = {rank: int(weight * scale) for rank, weight in weights.items()}
    by_remainder = sorted(weights, key=lambda rank: steps[rank] - weights[rank] * scale)
    for rank in by_remainder[: total - sum(steps.values())]:
        steps[rank] += 1
    return steps


def _positions(members: Sequence[Member], steps: Mapping[int, float]) -> float:
    return sum(member.effective_batch * steps[member.rank] for member in members)


def _step_times(members: Sequence[Member]) -> tuple[dict[int, float], bool]:
    """Each member's time per step, and whether that is in seconds or only relative.

    One that has not been measured is taken to be like the others, as its hint has it.
    """
    known = [m.speed.step_s * m.speed.hint / m.effective_batch for m in members if m.speed.step_s]
    typical = statistics.median(known) if known else 1.0
    step_s = {m.rank: m.speed.step_s or typical * m.effective_batch / m.speed.hint for m in members}
    return step_s, bool(known)


def _one_step_each(members: Sequence[Member], left: int) -> Plan:
    lease = dict.fromkeys((member.rank for member in members), 0)
    for _ in range(1 + max(member.lookahead for member in members)):
        for member in members:
            lease[member.rank] += left > 0
            left -= member.effective_batch
    steps = {rank: min(1, held) for rank, held in lease.items()}
    return Plan(steps, steps, lease, expected_s=None)


def _timed(members: Sequence[Member], step_s: dict[int, float], window_s: float, left: int) -> Plan:
    left_s = left / sum(member.effective_batch / step_s[member.rank] for member in members)
    if left_s <= _STRETCH * window_s:
        steps = _finish_together(members, step_s, left)
        _add_probes(members, steps)
        expected_s = max(steps[rank] * step_s[rank] for rank in steps)
        return Plan(steps, steps, steps, expected_s, _STRETCH * expected_s)
    if left_s < 2 * window_s:
        # Two even windows end the epoch better than a full one and a sliver.
        anchor_s = max(step_s.values())
        window_s = math.ceil(left_s / 2 / anchor_s) * anchor_s
    expected = {rank: max(1, round(window_s / s)) for rank, s in step_s.items()}
    wanted = {m.rank: math.ceil(_SLACK * expected[m.rank]) + m.lookahead for m in members}
    fits = _positions(members, wanted) <= left
    lease = wanted if fits else _finish_together(members, step_s, left)
    expected = {rank: min(expected[rank], lease[rank]) for rank in lease}
    return Plan(expected, lease, lease, window_s, window_s)


def _finish_together(members: Sequence[Member], step_s: Mapping[int, float], left: int) -> Steps:
    """Deal `left` positions so that the last step ends as early as it can."""
    effective_batches = {member.rank: member.effective_batch for member in members}
    rate = sum(effective_batches[rank] / s for rank, s in step_s.items())
    steps = {rank: int(left / rate / s) for rank, s in step_s.items()}
    next_ends = [((steps[rank] + 1) * s, rank) for rank, s in step_s.items()]
    heapq.heapify(next_ends)
    left -= int(_positions(members, steps))
    while left > 0:
        end, rank = next_ends[0]
        steps[rank] += 1
        left -= effective_batches[rank]
        heapq.heapreplace(next_ends, (end + step_s[rank], rank))
    return steps


def _add_probes(members: Sequence[Member], steps: Steps) -> None:
    """A probe replaces at least its own size, or the epoch would run past its limit on steps."""
    busiest = max(members, key=lambda member: steps[member.rank])
    for member in members:
        replaced = math.ceil(member.effective_batch / busiest.effective_batch)
        if not steps[member.rank] and member.speed.due_a_probe and steps[busiest.rank] > replaced:
            steps[busiest.rank] -= replaced
            steps[member.rank] = 1


def _with_lookahead(members: Sequence[Member], steps: Steps, left: int) -> Steps:
    lease = {member.rank: steps[member.rank] + member.lookahead for member in members}
    return lease if _positions(members, lease) <= left else steps
