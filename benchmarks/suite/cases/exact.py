"""The exact policy: against one device and DDP on a character GPT, and at the limits of its step.

GPT: one epoch, with the same batches of 64 for every trainer, so all end at one loss. The slow
worker also trains a second model on 1.5 times the samples of each of its parts. For DDP's matched
batches, step time is measured at two sizes and the 64 are split to even it out.

Sleeping devices: each sleeps for a fixed time per sample, and the ideal is the sum of those rates.
The batch has 240 samples, and an ideal step takes 0.1 s.

25M parameters: two equal workers with 32 samples each, against DDP with its faster settings.
"""

from dataclasses import replace

from suite import baselines, workloads
from suite.cases import race
from suite.runner import CaseRunner
from suite.tables import Group, Row, at_least, markdown, spread
from suite.trial import Device

SECONDS = 300
SLEEPERS = {"5:3:2": (5, 3, 2), "8:1": (8, 5.3, 3.5, 2.3, 1.5, 1)}

_EXACT, _NAME = [{"policy": "exact"}], "Paceline, policy=exact"
_ALONE, _MATCHED = "fast device alone", "DDP, matched batches"
_SLEEPERS_BATCH, _SLEEPERS_STEP_S = 240, 0.1


def measure(runner: CaseRunner) -> None:
    devices = Device(), Device(slowdown_per_sample=race.SLOWDOWN)
    trial = runner.trial(
        workloads.gpt().shrunk(2) if runner.smoke else workloads.gpt(), devices, same_batches=True
    )
    halves = replace(trial, batch_sizes=(32, 32))
    runner.run("GPT", _ALONE, baselines.alone, trial)
    runner.paceline("GPT", trial, _EXACT)
    runner.run("GPT", _MATCHED, race.matched_ddp, halves)
    runner.run("GPT", "DDP", baselines.ddp, halves)

    for group, speeds in SLEEPERS.items():
        unit_s = _SLEEPERS_STEP_S * sum(speeds) / _SLEEPERS_BATCH
        workload = workloads.tiny(runner.size(150, 10), _SLEEPERS_BATCH)
        sleepers = [Device(sample_s=unit_s / speed) for speed in speeds]
        runner.paceline(group, runner.trial(workload, sleepers), _EXACT)

    workload = workloads.large(runner.size(60, 6), runner.size(1024, 64), batch_size=64)
    trial = runner.trial(workload, [Device()] * 2)
    runner.paceline("25M", trial, [{"policy": "exact", "set_aside": "false"}])
    runner.run("25M", "DDP", baselines.ddp, replace(trial, batch_sizes=(32, 32)))


def rows(records: list[dict]) -> list[Row]:
    gpt, ideal = Group(records, "GPT"), _SLEEPERS_BATCH / _SLEEPERS_STEP_S
    case = f"Exact, character GPT, real compute at {race.SLOWDOWN}:1"
    found = [
        at_least(case, bound, f"the speed of {name}", gpt.ratio(_NAME, name))
        for name, bound in ((_ALONE, 1.3), ("DDP", 1.0), (_MATCHED, 1.0))
    ]
    for name in SLEEPERS:
        speeds = [speed / ideal for speed in Group(records, name).value(_NAME, "speed")]
        found.append(
            at_least(f"Exact, sleeping devices (simulated) at {name}", 0.95, "ideal", speeds)
        )
    ratio = Group(records, "25M").ratio(f"{_NAME}, set_aside=false", "DDP")
    return [*found, at_least("Exact, 2 equal workers, 25M parameters", 1 / 1.05, "DDP", ratio)]


def details(records: list[dict]) -> str:
    group, columns = Group(records, "GPT"), {"seconds": ".1f", "test_loss": ".4f"}
    lines = [
        [name, *(spread(group.value(name, key), form) for key, form in columns.items())]
        for name in group.names
    ]
    return markdown(["Character GPT", "Seconds", "Test loss"], lines)
