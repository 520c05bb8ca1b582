"""Two equal workers with real compute, on two hosts that are joined by 100 Mbit/s each way.

The hosts are network namespaces, and `tc` shapes the link with a token bucket and no added delay.
The model is the CNN with a wider hidden layer. DDP takes the same time for every step, so
its speed comes from a short run over the link, and its test loss from the whole run in one process.
"""

import functools
from dataclasses import replace

from suite import baselines, paceline_runs, workloads
from suite.runner import IDEAL, CaseRunner
from suite.tables import Group, Row, at_least, markdown, spread
from suite.trial import Device, Result, Trial

SECONDS = 80
MBIT = 100
UNITS = 352
EPOCHS = 2
VARIANTS = ({}, {"policy": "async"}, {"compression": "bf16"}, {"compression": "int8"})

_GROUP = f"{MBIT} Mbit/s"
_DDP_STEPS = 30


def measure(runner: CaseRunner) -> None:
    here = runner.trial(workloads.wide_cnn(UNITS), [Device()] * 2, epochs=runner.size(EPOCHS, 1))
    apart = replace(here, link_mbit=MBIT)
    runner.ideal(_GROUP, IDEAL[0], here, seconds=2.0)
    runner.paceline(_GROUP, apart, VARIANTS)
    runner.ideal(_GROUP, IDEAL[1], here, seconds=2.0)
    runner.run(_GROUP, "DDP", _ddp_briefly, apart)
    runner.run_at_once(
        (_GROUP, "DDP in one process", functools.partial(baselines.ddp_in_one_process, here)),
        (_GROUP, "one device", lambda: {"test_loss": baselines.alone(here)["test_loss"]}),
    )


def _ddp_briefly(trial: Trial) -> Result:
    epochs = min(trial.epochs, _DDP_STEPS * sum(trial.sizes) / len(trial.workload.train))
    size_bytes = sum(parameter.nbytes for parameter in trial.workload.build().parameters())
    return {
        "speed": baselines.ddp(replace(trial, epochs=epochs))["speed"],
        "model_mb": size_bytes / 1e6,
    }


def rows(records: list[dict]) -> list[Row]:
    group = Group(records, _GROUP)
    size = spread(group.value("DDP", "model_mb"), ".2f")
    case = f"Two hosts at {_GROUP}" + (f", a CNN of {size} MB" if size else "")
    speedups = group.ratio(paceline_runs.NAME, "DDP")
    return [
        at_least(case, 0.85, "ideal", group.of_ideal(paceline_runs.NAME)),
        Row(case, "at least 10 times DDP's speed", speedups, ".1f", lambda times: times >= 10),
    ]


def details(records: list[dict]) -> str:
    group = Group(records, _GROUP)
    lines = [
        [
            name,
            spread(group.of_ideal(name), ".1%"),
            spread(group.ratio(name, "DDP"), ".1f"),
            spread(group.value(name, "rounds"), ".0f"),
            spread(group.value(name, "test_loss"), ".3f"),
        ]
        for name in group.names
    ]
    return markdown([_GROUP, "Of ideal", "Against DDP", "Rounds", "Test loss"], lines)
