"""Test loss after equal samples, for each outer optimizer, with 2, 4 and 8 equal workers.

The workers' compute is real. Where there are more of them than cores they take turns, which slows
their rounds as well as their steps; the table gives the number of rounds that came of that. DDP's
loss is computed in one process, which averages one gradient for each worker at every step.

DDP's best setting is the better of the script's rate and that rate scaled. Paceline is set against
it with each of the two. One device gets a raised rate too, to show how much of the gain is only
that the script's rate had room to rise.
"""

import functools
import statistics

from paceline._protocol.settings import parse_settings

from suite import baselines, paceline_runs
from suite.runner import CaseRunner
from suite.tables import Group, Row, at_most, markdown, spread
from suite.trial import Device
from suite.workloads import LEARNERS

SECONDS = 330
COUNTS = (2, 4, 8)
OUTERS = ("momentum", "average", "slowmo", "diloco")

_ALONE, _DDP, _SCALED = "one device", "DDP", "DDP, lr x sqrt(N)"
_ALONE_SCALED, _PACELINE_SCALED = "one device, lr x sqrt(2)", f"{paceline_runs.NAME}, lr x sqrt(N)"


def measure(runner: CaseRunner) -> None:
    default = parse_settings(runner.settings).outer
    variants = [{}, *({"outer": outer} for outer in OUTERS if outer != default)]
    for name, (workload, epochs) in LEARNERS.items():
        for count in COUNTS:
            group = _group(name, count)
            trial = runner.trial(workload(), [Device()] * count, epochs=epochs)
            entries = [
                (group, _DDP, functools.partial(baselines.ddp_in_one_process, trial)),
                (
                    group,
                    _SCALED,
                    functools.partial(baselines.ddp_in_one_process, baselines.scaled(trial)),
                ),
            ]
            if count == COUNTS[0]:
                entries[:0] = [
                    (group, _ALONE, functools.partial(baselines.alone, trial)),
                    (
                        group,
                        _ALONE_SCALED,
                        functools.partial(baselines.alone, baselines.scaled(trial)),
                    ),
                ]
            runner.run_at_once(*entries)
            runner.run(group, _PACELINE_SCALED, paceline_runs.cohort, baselines.scaled(trial))
            runner.paceline(group, trial, variants)


def _group(workload: str, count: int) -> str:
    return f"{workload}, {count} workers"


def rows(records: list[dict]) -> list[Row]:
    found = []
    for name in LEARNERS:
        for count in COUNTS:
            group = Group(records, _group(name, count))
            for ours, same, rate in (
                (paceline_runs.NAME, _DDP, ""),
                (_PACELINE_SCALED, _SCALED, ", lr x sqrt(N)"),
            ):
                case = f"Test loss, {_group(name, count)}{rate}"
                against = functools.partial(group.ratio, ours, key="test_loss")
                if count == COUNTS[-1]:
                    found.append(at_most(case, 1, "DDP's at the same learning rate", against(same)))
                else:
                    found.append(at_most(case, 1, "DDP's best", against(_best_ddp(group))))
                if count == COUNTS[0]:
                    found.append(at_most(case, 1.02, "one device's", against(_ALONE)))
    return found


def _best_ddp(group: Group) -> str:
    losses = {name: group.value(name, "test_loss") for name in (_DDP, _SCALED)}
    return min(losses, key=lambda name: statistics.median(losses[name] or [float("inf")]))


def details(records: list[dict]) -> str:
    tables = []
    for workload in LEARNERS:
        groups = [Group(records, _group(workload, count)) for count in COUNTS]
        names = dict.fromkeys(name for group in groups for name in group.names)
        lines = [[n, *(spread(g.value(n, "test_loss"), ".3f") for g in groups)] for n in names]
        rounds = (spread(group.value(paceline_runs.NAME, "rounds"), ".0f") for group in groups)
        heading = [f"Test loss, {workload}", *(f"{count} workers" for count in COUNTS)]
        tables.append(markdown(heading, [*lines, ["Paceline's rounds", *rounds]]))
    return "\n\n".join(tables)
