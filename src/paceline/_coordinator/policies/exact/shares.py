"""What a step costs each worker, and the split of a batch that ends it soonest."""

import statistics
from dataclasses import dataclass, replace

from paceline._coordinator.cohort.roster import Member
from paceline._coordinator.run_state import RunState
from paceline._protocol.messages import StepTimes

_EVIDENCE = 3  # Measurements of every worker, before any is sidelined.
_CLEARLY_BETTER = 1.05  # Fewer workers are taken only for this much of a gain.
_DISTINCT = 1.2  # Two measurements show the fixed cost only if their sizes differ by this factor.
_JUMP = 1.5  # A change by this factor is a new speed, and not noise.
# A model whose cost per sample is under half of the true one would make the shares oscillate.
_MOST_FIXED = 0.5


@dataclass(frozen=True)
class Cost:
    """A worker's time for a step, without the sum: a fixed part, and a part for each sample."""

    fixed_s: float
    sample_s: float
    latest: StepTimes | None = None
    measurements: int = 0

    def time_s(self, samples: float) -> float:
        return self.fixed_s + samples * self.sample_s

    def after(self, times: StepTimes) -> "Cost":
        """The cost after another measurement. The line always passes close to the newest one."""
        compute_s, overhead_s = max(times.compute_s, 1e-6), 0.0
        if last := self.latest:
            overhead_s = self.fixed_s - last.update_s  # Of the forward and backward passes.
            expected_s = self.time_s(times.samples) - last.update_s
            if not 1 / _DISTINCT < times.samples / last.samples < _DISTINCT:
                slope = (compute_s - last.compute_s) / (times.samples - last.samples)
                overhead_s = compute_s - slope * times.samples if slope > 0 else overhead_s
            elif 1 / _JUMP < compute_s / expected_s < _JUMP and self.measurements >= _EVIDENCE:
                compute_s = (compute_s + expected_s) / 2
        overhead_s = min(max(overhead_s, 0.0), _MOST_FIXED * compute_s)
        sample_s = (compute_s - overhead_s) / times.samples
        return Cost(overhead_s + times.update_s, sample_s, times, self.measurements + 1)


class Shares:
    """Learns each worker's cost, and says who takes part in a step and with how many samples."""

    def __init__(self, run: RunState) -> None:
        self._run, self._settings = run, run.job.settings
        self._batch, self._least = run.job.spec.effective_batch, run.job.least_part
        self._costs: dict[Member, Cost] = {}
        self._sum_s = 0.0

    def measured(self, times: dict[Member, StepTimes]) -> None:
        for member, own in times.items():
            self._costs[member] = self._costs.get(member, Cost(0.0, 1.0)).after(own)
        if len(sums_s := [own.sum_s for own in times.values() if own.sum_s]) > 1:
            self._sum_s = min(sums_s)  # The others also waited for that worker.
        self._costs = {w: cost for w, cost in self._costs.items() if w in self._run.roster}

    def choose(self, members: list[Member], samples: int) -> list[Member]:
        """The workers for a segment whose first batch has so many samples.

        Those who are not worth having are sidelined. For a short batch, more may sit out.
        """
        costs, settings = self._costs_of(members), self._settings
        ranked = sorted(members, key=lambda member: costs[member].time_s(self._least))
        chosen = ranked[: max(1, self._batch // self._least)]
        why = f"a batch of {self._batch} cannot be split further"
        sure = all(costs[member].measurements >= _EVIDENCE for member in chosen)
        if sure and settings.set_aside and not settings.shares:
            choices = [chosen[:count] for count in range(len(chosen), 1, -1)]
            choices.append([min(chosen, key=lambda member: costs[member].time_s(self._batch))])
            times_s = [self.step_s(choice) or 0.0 for choice in choices]
            best = next(at for at, s in enumerate(times_s) if s <= _CLEARLY_BETTER * min(times_s))
            if best:
                chosen, why = choices[best], "each step is quicker without"
        if left_out := [member for member in members if member not in chosen]:
            self._run.sidelined.sideline(left_out, why)
            for member in self._costs.keys() & left_out:  # It gets a new trial when it is back.
                self._costs[member] = replace(self._costs[member], measurements=0)
        chosen.sort(key=lambda member: member is not self._run.roster.primary)
        return sorted(chosen[: max(1, samples // self._least)], key=lambda member: member.rank)

    def split(self, members: list[Member], samples: int) -> tuple[int, ...]:
        """Each member's samples, so that the last to finish does so as early as it can.

        Every step waits for that one, so rounding is not spread over steps.
        """
        costs = list(self._costs_of(members).values())
        if shares := self._settings.shares:
            costs = [Cost(0.0, 1 / shares[member.rank]) for member in members]
        rate = sum(1 / cost.sample_s for cost in costs)
        end_s = (samples + sum(cost.fixed_s / cost.sample_s for cost in costs)) / rate
        least, places = min(self._least, samples), range(len(costs))
        counts = [max(least, int((end_s - cost.fixed_s) / cost.sample_s)) for cost in costs]
        for _ in range(sum(counts) - samples):
            spare = (at for at in places if counts[at] > least)
            counts[max(spare, key=lambda at: costs[at].time_s(counts[at]))] -= 1
        for _ in range(samples - sum(counts)):
            counts[min(places, key=lambda at: costs[at].time_s(counts[at] + 1))] += 1
        return tuple(counts)

    def step_s(self, members: list[Member]) -> float | None:
        """What a whole step should take them. None unless all have been measured."""
        costs = self._costs_of(members).values()
        if not all(cost.measurements for cost in costs):
            return None
        own_s = map(Cost.time_s, costs, self.split(members, self._batch))
        return max(own_s) + self._sum_s * (len(members) > 1)

    def _costs_of(self, members: list[Member]) -> dict[Member, Cost]:
        """One that has not been measured is taken to be like the others, as its hint has it."""
        known = [self._costs[w].sample_s * w.speed.hint for w in members if w in self._costs]
        typical_s = statistics.median(known) if known else 1.0
        return {w: self._costs.get(w) or Cost(0.0, typical_s / w.speed.hint) for w in members}
