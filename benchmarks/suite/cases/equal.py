"""Two equal workers with real compute, against DDP, which has nobody to wait for here."""

from suite import paced, peers
from suite.heat import Heat
from suite.tables import Group, Row, at_least
from suite.trial import Device
from suite.workloads import LEARNERS

SECONDS = 14


def measure(heat: Heat) -> None:
    for group, (workload, epochs) in LEARNERS.items():
        trial = heat.trial(workload(), [Device()] * 2, epochs=epochs)
        heat.paceline(group, trial)
        heat.run(group, "DDP", peers.ddp, trial)


def rows(records: list[dict]) -> list[Row]:
    speeds = {name: Group(records, name).ratio(paced.NAME, "DDP") for name in LEARNERS}
    return [at_least(f"2 equal workers, {n}", 1, "DDP's speed", v) for n, v in speeds.items()]


def details(records: list[dict]) -> str:
    return ""
