"""A script run without a launcher, against the same steps in a plain loop with a `DataLoader`.

A step is a tiny model's, and a busy wait that brings it to about 1 ms. Both loops have a scheduler,
and Paceline's also logs the loss of each step. The machine's speed wanders by more than the target
allows, so the two take four turns for each seed, and the quickest of each counts.
"""

from suite import baselines, paceline_runs, workloads
from suite.runner import CaseRunner
from suite.tables import Group, Results, Row, at_most, spread
from suite.trial import Device

SECONDS = 30
TURNS = 4

_GROUP, _PLAIN = "1 ms steps", "plain loop"


def measure(runner: CaseRunner) -> None:
    steps = runner.size(3000, 200)
    trial = runner.trial(workloads.tiny(steps), [Device(spin_s=0.0008)])
    for turn in range(runner.size(TURNS, 1)):
        for name, trainer in ((_PLAIN, baselines.alone), (paceline_runs.NAME, paceline_runs.solo)):
            runner.run(
                _GROUP, f"{name} {turn}", lambda t, f=trainer: f(t) | {"steps": steps}, trial
            )


def _step_s(results: Results, name: str) -> float:
    if not (turns := [result for each, result in results.items() if each.startswith(name)]):
        raise KeyError(name)
    return min(result["seconds"] / result["steps"] for result in turns)


def rows(records: list[dict]) -> list[Row]:
    times = Group(records, _GROUP).each(
        lambda r: _step_s(r, paceline_runs.NAME) / _step_s(r, _PLAIN)
    )
    return [at_most(f"`python train.py`, {_GROUP}", 1.03, "a plain loop's time", times)]


def details(records: list[dict]) -> str:
    group = Group(records, _GROUP)
    step_ms = group.each(lambda results: 1e3 * _step_s(results, _PLAIN))
    return (
        f"A plain step took {spread(step_ms, '.2f')} ms. Leaving the `with` block, which is not "
        f"timed, took {spread(group.value(f'{paceline_runs.NAME} 0', 'closing_s'), '.2f')} s."
    )
