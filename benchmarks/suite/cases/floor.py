"""Cohorts in which the second worker has little to give, against the fast device alone.

The slow worker is slowed by throw-away steps, so it keeps its core busy. The device alone has the
machine to itself.
"""

from suite import paced, peers, workloads
from suite.heat import Heat
from suite.tables import Group, Row, at_least
from suite.trial import Device

SECONDS = 28

_ALONE = "fast device alone"
_COHORTS = {"CNN, 50:1": 50, "tiny model, 2.5:1": 2.5, "tiny model, 50:1": 50}


def measure(heat: Heat) -> None:
    tiny = workloads.tiny(heat.size(8000, 500))
    for group, slowdown in _COHORTS.items():
        workload = workloads.cnn() if group.startswith("CNN") else tiny
        trial = heat.trial(workload, [Device(), Device(slowdown=slowdown)])
        heat.run(group, _ALONE, peers.alone, trial)
        heat.paceline(group, trial)


def rows(records: list[dict]) -> list[Row]:
    speeds = {name: Group(records, name).ratio(paced.NAME, _ALONE) for name in _COHORTS}
    return [at_least(f"2 workers, {n}", 0.95, f"the {_ALONE}", v) for n, v in speeds.items()]


def details(records: list[dict]) -> str:
    return ""
