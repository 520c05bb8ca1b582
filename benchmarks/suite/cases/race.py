"""Two workers at 2.5:1, with real compute, against every baseline.

The slow worker does 1.5 throw-away steps on a second model for each real one. The ideal is measured
just before and after Paceline's run. Baselines that average do so every 20 steps. For DDP's matched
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

from suite import baselines, paceline_runs, processes, torchft_baselines
from suite.runner import IDEAL, CaseRunner
from suite.tables import Group, Results, Row, at_least, markdown, spread
from suite.training import Learner, endless
from suite.trial import Device, Result, Trial
from suite.workloads import LEARNERS

SECONDS = 360
SLOWDOWN = 2.5
GOAL_SHARE = 0.8
GOAL = f"fast device alone, {GOAL_SHARE:.0%} of the samples"

_UNSYNCHRONISED_S = 3.0
_TIMED_STEPS = 15


def measure(runner: CaseRunner) -> None:
    for group, (workload, epochs) in LEARNERS.items():
        devices = Device(), Device(slowdown=SLOWDOWN)
        trial = runner.trial(workload(), devices, epochs=epochs, curve=True)
        scaled = baselines.scaled(trial)
        runner.run(group, GOAL, baselines.alone, replace(trial, epochs=GOAL_SHARE * epochs))
        runner.ideal(group, IDEAL[0], trial, _UNSYNCHRONISED_S)
        runner.paceline(group, trial)
        runner.ideal(group, IDEAL[1], trial, _UNSYNCHRONISED_S)
        runner.run(group, f"{paceline_runs.NAME}, lr x sqrt(2)", paceline_runs.cohort, scaled)
        runner.paceline(group, trial, [{"policy": "async"}])
        runner.run(group, "DDP, lr x sqrt(2), matched batches", matched_ddp, scaled)
        runner.run(group, "DDP, lr x sqrt(2)", baselines.ddp, scaled)
        runner.run(group, "DDP", baselines.ddp, trial)
        runner.run(group, "periodic averaging, lr x sqrt(2)", baselines.periodic_averaging, scaled)
        runner.run(group, "torchft LocalSGD, lr x sqrt(2)", torchft_baselines.local_sgd, scaled)
        runner.run(group, "torchft DiLoCo", torchft_baselines.diloco, trial)


def matched_ddp(trial: Trial) -> Result:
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
    return baselines.ddp(replace(trial, batch_sizes=sizes)) | {"batch_sizes": sizes}


def _step_s(trial: Trial, batch_size: int) -> float:
    def measure_step() -> float:
        learner = Learner(trial.workload, _TIMED_STEPS)
        batches, times = endless(DataLoader(trial.workload.train, batch_size)), []
        for _ in range(_TIMED_STEPS):
            began = time.perf_counter()
            learner.step(next(batches))
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    return processes.results([processes.Fork(measure_step)])[0]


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


def _against_the_best_baseline(results: Results) -> float:
    """A baseline that never reached the goal would have needed at least the time that it ran."""
    others = [
        n for n in results if n not in (GOAL, *IDEAL) and not n.startswith(paceline_runs.NAME)
    ]
    if not others:
        raise KeyError("no baseline ran")
    ran = {name: results[name]["seconds"] / results[GOAL]["seconds"] for name in others}
    best = min(min(time_to_goal(results, name), ran[name]) for name in others)
    return time_to_goal(results, paceline_runs.NAME) / best


def rows(records: list[dict]) -> list[Row]:
    speeds, times = [], []
    for name in LEARNERS:
        group = Group(records, name)
        case = f"2 workers at {SLOWDOWN}:1, real compute, {name}"
        speeds.append(at_least(case, 0.95, "ideal", group.of_ideal(paceline_runs.NAME)))
        case = f"Time to one device's final test loss, {name}"
        for whose, figure in (
            ("that device's", lambda results: time_to_goal(results, paceline_runs.NAME)),
            ("the best peer's", _against_the_best_baseline),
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
            spread(group.ratio(paceline_runs.NAME, name), ".2f"),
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
        f"Paceline ran for {spread(group.value(paceline_runs.NAME, 'seconds'), '.1f')} s, at "
        f"{spread(group.value(paceline_runs.NAME, 'busy'), '.1%')} of its workers' speeds "
        "within that run."
    )
