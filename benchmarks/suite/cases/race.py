"""Two workers at 2.5:1, with real compute, against every peer.

The slow worker does 1.5 throw-away steps on a second model for each real one. The ideal is measured
just before and after Paceline's run. Peers that average do so every 20 steps. For DDP's matched
batches, step time is measured at two batch sizes, and the usual total is split to even it out.

For the time to a test loss, the goal is the final loss of the fast device alone, with its schedule
fitted to 80% of the samples. The others get all the samples, since a cohort learns a little less
from each, and a run that anneals to its end cannot go on. Rank 0's model is copied at five points
and tested after the run, and the time at which it passes the goal is interpolated.
"""

import itertools
import math
import statistics
import time
from dataclasses import replace

from torch.utils.data import DataLoader

from suite import paced, peers, processes, torchft_peers
from suite.heat import IDEAL, Heat
from suite.tables import Group, Results, Row, at_least, markdown, spread
from suite.training import Learner, endless
from suite.trial import Device, Result, Trial
from suite.workloads import LEARNERS

SECONDS = 360
SLOWDOWN = 2.5
GOAL_SHARE = 0.8
GOAL = f"fast device alone, {GOAL_SHARE:.0%} of the samples"

_UNSYNCHRONISED_S = 3.0
_PROBE_STEPS = 15


def measure(heat: Heat) -> None:
    for group, (workload, epochs) in LEARNERS.items():
        devices = Device(), Device(slowdown=SLOWDOWN)
        trial = heat.trial(workload(), devices, epochs=epochs, curve=True)
        scaled = peers.scaled(trial)
        heat.run(group, GOAL, peers.alone, replace(trial, epochs=GOAL_SHARE * epochs))
        heat.ideal(group, IDEAL[0], trial, _UNSYNCHRONISED_S)
        heat.paceline(group, trial)
        heat.ideal(group, IDEAL[1], trial, _UNSYNCHRONISED_S)
        heat.run(group, f"{paced.NAME}, lr x sqrt(2)", paced.cohort, scaled)
        heat.paceline(group, trial, [{"policy": "async"}])
        heat.run(group, "DDP, lr x sqrt(2), matched batches", _matched_ddp, scaled)
        heat.run(group, "DDP, lr x sqrt(2)", peers.ddp, scaled)
        heat.run(group, "DDP", peers.ddp, trial)
        heat.run(group, "periodic averaging, lr x sqrt(2)", peers.periodic_averaging, scaled)
        heat.run(group, "torchft LocalSGD, lr x sqrt(2)", torchft_peers.local_sgd, scaled)
        heat.run(group, "torchft DiLoCo", torchft_peers.diloco, trial)


def _matched_ddp(trial: Trial) -> Result:
    total = sum(trial.sizes)
    few, many = total // 8, total - total // 8
    few_s, many_s = _step_s(trial, few), _step_s(trial, many)

    def longest_s(slow: int) -> float:
        fast_s, slow_s = (
            few_s + (many_s - few_s) * (size - few) / (many - few) for size in (total - slow, slow)
        )
        return max(fast_s, SLOWDOWN * slow_s)

    slow = min(range(2, total // 2), key=longest_s)
    sizes = total - slow, slow
    return peers.ddp(replace(trial, batch_sizes=sizes)) | {"batch_sizes": sizes}


def _step_s(trial: Trial, batch_size: int) -> float:
    def probe() -> float:
        learner = Learner(trial.workload, _PROBE_STEPS)
        batches, times = endless(DataLoader(trial.workload.train, batch_size)), []
        for _ in range(_PROBE_STEPS):
            began = time.perf_counter()
            learner.step(next(batches))
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    return processes.results([processes.Fork(probe)])[0]


def time_to_goal(results: Results, name: str) -> float:
    """As a share of the time that the fast device took."""
    goal, curve = results[GOAL]["test_loss"], results[name]["curve"]
    if name == GOAL:
        return 1.0
    if curve[0][1] <= goal:
        return curve[0][0] / results[GOAL]["seconds"]
    for (before_s, above), (after_s, loss) in itertools.pairwise(curve):
        if loss <= goal:
            at_s = before_s + (after_s - before_s) * (above - goal) / (above - loss)
            return at_s / results[GOAL]["seconds"]
    return math.inf


def _against_the_best_peer(results: Results) -> float:
    """A peer that never reached the goal would have needed at least the time that it ran."""
    others = [n for n in results if n not in (GOAL, *IDEAL) and not n.startswith(paced.NAME)]
    if not others:
        raise KeyError("no peer ran")
    ran = {name: results[name]["seconds"] / results[GOAL]["seconds"] for name in others}
    best = min(min(time_to_goal(results, name), ran[name]) for name in others)
    return time_to_goal(results, paced.NAME) / best


def rows(records: list[dict]) -> list[Row]:
    speeds, times = [], []
    for name in LEARNERS:
        group = Group(records, name)
        case = f"2 workers at {SLOWDOWN}:1, real compute, {name}"
        speeds.append(at_least(case, 0.95, "ideal", group.of_ideal(paced.NAME)))
        case = f"Time to one device's final test loss, {name}"
        for whose, figure in (
            ("that device's", lambda results: time_to_goal(results, paced.NAME)),
            ("the best peer's", _against_the_best_peer),
        ):
            times.append(Row(case, f"under 100% of {whose}", group.each(figure), ".0%", _under_one))
    return speeds + times


def _under_one(value: float) -> bool:
    return value < 1


def details(records: list[dict]) -> str:
    goal = (
        "The goal is the final test loss of the fast device alone, with its schedule fitted to "
        f"{GOAL_SHARE:.0%} of the samples. The others get them all. Times are shares of its time."
    )
    return "\n\n".join([goal, *(_table(Group(records, name), name) for name in LEARNERS)])


def _table(group: Group, title: str) -> str:
    heading = [title, "Of ideal", "Paceline's speed against it", "Test loss", "Time to the goal"]
    lines = [
        [
            name,
            spread(group.of_ideal(name), ".0%"),
            spread(group.ratio(paced.NAME, name), ".2f"),
            spread(group.value(name, "test_loss"), ".3f"),
            spread(group.each(lambda results, name=name: time_to_goal(results, name)), ".0%"),
        ]
        for name in group.names
    ]
    gap = group.each(
        lambda results: results[IDEAL[0]]["speeds"][0] / results[IDEAL[0]]["speeds"][1]
    )
    return (
        f"{markdown(heading, lines)}\n\nThe fast worker was {spread(gap, '.2f')} times the faster. "
        f"Paceline ran for {spread(group.value(paced.NAME, 'seconds'), '.1f')} s, at "
        f"{spread(group.value(paced.NAME, 'busy'), '.1%')} of its workers' speeds within that run."
    )
