"""The coordinator's CPU time for a round, with simulated workers. `coordinator.py` measures it.

Growth is the cost for each worker in the largest cohort, against that in the next largest. It is
100% if the cost is linear, and the target allows half as much again for noise and caches.
"""

import importlib

from suite.runner import CaseRunner
from suite.tables import Group, Results, Row, at_most, markdown, spread
from suite.trial import Result, Unavailable

SECONDS = 7

_GROUP, _NAME = "simulated workers", "coordinator"


def measure(runner: CaseRunner) -> None:
    runner.run_at_once((_GROUP, _NAME, _milliseconds))


def _milliseconds() -> Result:
    try:
        return importlib.import_module("coordinator").measure()
    except ModuleNotFoundError as error:
        raise Unavailable(str(error)) from None


def _growth(results: Results) -> float:
    *_, smaller, largest = sorted(results[_NAME], key=int)
    return (results[_NAME][largest] / int(largest)) / (results[_NAME][smaller] / int(smaller))


def rows(records: list[dict]) -> list[Row]:
    group, case = Group(records, _GROUP), f"The coordinator at 1,000 {_GROUP}"
    return [
        Row(
            case, "under 50 ms of CPU a round", group.value(_NAME, "1000"), ".1f", lambda v: v < 50
        ),
        at_most(case, 1.5, "linear growth", group.each(_growth)),
    ]


def details(records: list[dict]) -> str:
    group = Group(records, _GROUP)
    counts = sorted({n for results in group.seeds.values() for n in results[_NAME]}, key=int)
    lines = [[count, spread(group.value(_NAME, count), ".2f")] for count in counts]
    return markdown(["Workers", "Milliseconds of CPU a round"], lines)
