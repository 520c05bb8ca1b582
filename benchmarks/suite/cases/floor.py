"""Cohorts in which the second worker has little to give, against the fast device alone.

The slow worker is slowed by throw-away steps, so it keeps its core busy. The device alone has the
machine to itself. Cores of one machine slow each other, as separate devices would not, so the table
also gives the fast device's speed while the slow one runs beside it with no synchronisation.
"""

from suite import baselines, paceline_runs, workloads
from suite.runner import IDEAL, CaseRunner
from suite.tables import Group, Results, Row, at_least, markdown, spread
from suite.trial import Device

SECONDS = 65

_ALONE = "fast device alone"
_COHORTS = {"CNN, 50:1": 50, "tiny model, 2.5:1": 2.5, "tiny model, 50:1": 50}


def measure(runner: CaseRunner) -> None:
    tiny = workloads.tiny(runner.size(20_000, 500))
    for group, slowdown in _COHORTS.items():
        workload, epochs = (workloads.cnn(), 2) if group.startswith("CNN") else (tiny, 1)
        trial = runner.trial(workload, [Device(), Device(slowdown=slowdown)], epochs=epochs)
        runner.run(group, _ALONE, baselines.alone, trial)
        runner.paceline(group, trial)
        runner.ideal(group, IDEAL[1], trial, seconds=3.0)


def rows(records: list[dict]) -> list[Row]:
    speeds = {name: Group(records, name).ratio(paceline_runs.NAME, _ALONE) for name in _COHORTS}
    return [at_least(f"2 workers, {n}", 0.95, f"the {_ALONE}", v) for n, v in speeds.items()]


def details(records: list[dict]) -> str:
    def beside(results: Results) -> float:
        return results[paceline_runs.NAME]["speed"] / results[IDEAL[1]]["speeds"][0]

    groups = {name: Group(records, name) for name in _COHORTS}
    lines = [
        [
            name,
            spread(group.each(beside), ".1%"),
            spread(group.value(paceline_runs.NAME, "busy"), ".1%"),
        ]
        for name, group in groups.items()
    ]
    heading = ["Cohort", "Of the fast device beside the slow", "Of its workers' speeds in the run"]
    return markdown(heading, lines)
