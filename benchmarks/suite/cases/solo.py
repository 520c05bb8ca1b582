"""A script run without a launcher, against the same steps in a plain loop with a `DataLoader`.

A step is a tiny model's, and a busy wait that brings it to about 1 ms. That holds it steady on a
noisy machine. Both loops have a scheduler, and Paceline's also logs the loss of each step.
"""

from suite import paced, peers, workloads
from suite.heat import Heat
from suite.tables import Group, Row, at_most, spread
from suite.trial import Device

SECONDS = 7

_GROUP, _PLAIN = "1 ms steps", "plain loop"


def measure(heat: Heat) -> None:
    steps = heat.size(3000, 200)
    trial = heat.trial(workloads.tiny(steps), [Device(spin_s=0.0008)])
    for name, contestant in ((_PLAIN, peers.alone), (paced.NAME, paced.solo)):
        heat.run(_GROUP, name, lambda t, run=contestant: run(t) | {"steps": steps}, trial)


def rows(records: list[dict]) -> list[Row]:
    times = Group(records, _GROUP).ratio(paced.NAME, _PLAIN, "seconds")
    return [at_most(f"`python train.py`, {_GROUP}", 1.03, "a plain loop's time", times)]


def details(records: list[dict]) -> str:
    group = Group(records, _GROUP)
    step_ms = group.each(
        lambda results: 1e3 * results[_PLAIN]["seconds"] / results[_PLAIN]["steps"]
    )
    return (
        f"A plain step took {spread(step_ms, '.2f')} ms. Leaving the `with` block, which is not "
        f"timed, took {spread(group.value(paced.NAME, 'closing_s'), '.2f')} s."
    )
