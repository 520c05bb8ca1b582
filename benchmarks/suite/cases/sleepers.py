"""Six simulated devices, whose steps are sleeps of 10 to 80 ms, for three epochs and about 12 s.

The ideal is measured with steady sleeps. Jitter is Gaussian with a mean of zero, so it has the same
ideal. In the last run the fastest device turns 3 times slower in the middle of the second epoch,
and the ideal falls by what that device then loses.
"""

from dataclasses import replace

from suite import paceline_runs, workloads
from suite.runner import IDEAL, CaseRunner
from suite.tables import Group, Results, Row, at_least, markdown, spread
from suite.trial import Device

SECONDS = 45
STEPS_S = (0.010, 0.015, 0.023, 0.035, 0.053, 0.080)
EPOCHS = 3
JITTER = 0.2
SLOWDOWN = 3
RUNS = {"steady": 0.95, f"{JITTER:.0%} jitter": 0.93, f"one turns {SLOWDOWN} times slower": 0.93}

_GROUP = "6 sleeping devices"


def measure(runner: CaseRunner) -> None:
    seconds, devices = runner.size(12.0, 1.5), [Device(sleep_s=step_s) for step_s in STEPS_S]
    workload = workloads.tiny(round(seconds / EPOCHS * sum(1 / step_s for step_s in STEPS_S)))
    runner.ideal(_GROUP, IDEAL[0], runner.trial(workload, devices), seconds=2.0)
    jittery = [replace(device, jitter=JITTER) for device in devices]
    turning = [replace(devices[0], later=(seconds / 2, SLOWDOWN)), *devices[1:]]
    for name, cohort in zip(RUNS, (devices, jittery, turning), strict=True):
        runner.run(
            _GROUP,
            name,
            lambda trial: paceline_runs.cohort(trial) | {"later": trial.devices[0].later},
            runner.trial(workload, cohort, epochs=EPOCHS),
        )


def _of_ideal(group: Group, name: str) -> list[float]:
    def figure(results: Results) -> float:
        result, speeds = results[name], results[IDEAL[0]]["speeds"]
        after_s, times = result["later"] or (0.0, 1.0)
        lost = speeds[0] * (1 - 1 / times) * max(0.0, 1 - after_s / result["seconds"])
        return result["speed"] / (sum(speeds) - lost)

    return group.each(figure)


def rows(records: list[dict]) -> list[Row]:
    group = Group(records, _GROUP)
    return [
        at_least(f"{_GROUP} (simulated) at 8:1, {name}", bound, "ideal", _of_ideal(group, name))
        for name, bound in RUNS.items()
    ]


def details(records: list[dict]) -> str:
    group = Group(records, _GROUP)
    columns = {"Seconds": ("seconds", ".1f"), "Rounds": ("rounds", ".0f")}
    lines = [
        [name, *(spread(group.value(name, key), form) for key, form in columns.values())]
        for name in group.names
    ]
    return markdown([_GROUP, *columns], lines)
