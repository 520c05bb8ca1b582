"""Two equal workers with real compute, on two hosts that are joined by 100 Mbit/s each way.

The hosts are network namespaces, and `tc` shapes the link with a token bucket and no added delay.
The model is the CNN with a wider hidden layer. DDP takes the same time for every step, so
its speed comes from a short run over the link, and its test loss from the whole run in one process.
"""

import functools
from dataclasses import replace

from suite import paced, peers, workloads
from suite.heat import IDEAL, Heat
from suite.tables import Group, Row, at_least, markdown, spread
from suite.trial import Device, Result, Trial

SECONDS = 80
MBIT = 100
UNITS = 352
EPOCHS = 2
VARIANTS = ({}, {"policy": "async"}, {"compression": "bf16"}, {"compression": "int8"})

_GROUP = f"{MBIT} Mbit/s"
_DDP_STEPS = 30


def measure(heat: Heat) -> None:
    here = heat.trial(workloads.wide_cnn(UNITS), [Device()] * 2, epochs=heat.size(EPOCHS, 1))
    apart = replace(here, link_mbit=MBIT)
    heat.ideal(_GROUP, IDEAL[0], here, seconds=2.0)
    heat.paceline(_GROUP, apart, VARIANTS)
    heat.ideal(_GROUP, IDEAL[1], here, seconds=2.0)
    heat.run(_GROUP, "DDP", _ddp_briefly, apart)
    heat.together(
        (_GROUP, "DDP in one process", functools.partial(peers.ddp_in_one_process, here)),
        (_GROUP, "one device", lambda: {"test_loss": peers.alone(here)["test_loss"]}),
    )


def _ddp_briefly(trial: Trial) -> Result:
    epochs = min(trial.epochs, _DDP_STEPS * sum(trial.sizes) / len(trial.workload.train))
    size_bytes = sum(parameter.nbytes for parameter in trial.workload.build().parameters())
    return {
        "speed": peers.ddp(replace(trial, epochs=epochs))["speed"],
        "model_mb": size_bytes / 1e6,
    }


def rows(records: list[dict]) -> list[Row]:
    group = Group(records, _GROUP)
    size = spread(group.value("DDP", "model_mb"), ".2f")
    case = f"Two hosts at {_GROUP}" + (f", a CNN of {size} MB" if size else "")
    speedups = group.ratio(paced.NAME, "DDP")
    return [
        at_least(case, 0.85, "ideal", group.of_ideal(paced.NAME)),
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
