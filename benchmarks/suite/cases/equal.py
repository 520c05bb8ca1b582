"""Two equal workers with real compute, against DDP, which has nobody to wait for here.

Only speed counts, so the run is one pass over at most 400 batches.
"""

from suite import baselines, paceline_runs
from suite.runner import CaseRunner
from suite.tables import Group, Row, at_least
from suite.trial import Device
from suite.workloads import LEARNERS

SECONDS = 14

_BATCHES = 400


def measure(runner: CaseRunner) -> None:
    for group, (workload, _) in LEARNERS.items():
        trial = runner.trial(workload().shrunk(_BATCHES), [Device()] * 2)
        runner.paceline(group, trial)
        runner.run(group, "DDP", baselines.ddp, trial)


def rows(records: list[dict]) -> list[Row]:
    speeds = {name: Group(records, name).ratio(paceline_runs.NAME, "DDP") for name in LEARNERS}
    return [at_least(f"2 equal workers, {n}", 1, "DDP's speed", v) for n, v in speeds.items()]


def details(records: list[dict]) -> str:
    return ""
