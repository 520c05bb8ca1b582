"""Runs one case with one seed."""

import functools
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from suite import baselines, paceline_runs
from suite.processes import Failed, Fork, end_descendants, results
from suite.trial import Device, Result, Trainer, Trial, Unavailable
from suite.workloads import Workload

IDEAL = ("unsynchronised, before", "unsynchronised, after")

_SMOKE_BATCHES = 40
_T = TypeVar("_T")

Entry = tuple[str, str, Callable[[], Result]]  # A group, a trainer's name, and its run.


@dataclass(frozen=True, kw_only=True)
class CaseRunner:
    """Runs a case's trainers, each in a fork, and stores their results."""

    seed: int
    smoke: bool
    settings: Mapping[str, str]  # For every Paceline trainer. A variant's own come first.
    only: str | None
    store: Callable[[dict[str, Any]], None]

    def size(self, full: _T, smoke: _T) -> _T:
        return smoke if self.smoke else full

    def trial(self, workload: Workload, devices: Sequence[Device], **options: Any) -> Trial:
        if self.smoke and workload.test:
            workload = workload.shrunk(_SMOKE_BATCHES)
        options |= {"seed": self.seed, "settings": self.settings}
        return Trial(workload=workload, devices=tuple(devices), **options)

    def run(self, group: str, name: str, trainer: Trainer, trial: Trial) -> None:
        self.run_at_once((group, name, functools.partial(trainer, trial)))

    def paceline(
        self, group: str, trial: Trial, variants: Sequence[paceline_runs.Variant] = ({},)
    ) -> None:
        for variant in variants:
            varied = replace(trial, settings={**trial.settings, **variant})
            self.run(group, paceline_runs.name_of(variant), paceline_runs.cohort, varied)

    def ideal(self, group: str, name: str, trial: Trial, seconds: float) -> None:
        measure = functools.partial(baselines.unsynchronised, seconds=self.size(seconds, 0.3))
        self.run(group, name, measure, trial)

    def run_at_once(self, *entries: Entry) -> None:
        """Run several at once, which suits only those whose time does not count."""
        began = time.monotonic()
        chosen = [entry for entry in entries if self._is_chosen(*entry[:2])]
        try:
            for group, name, fork in [(group, name, Fork(work)) for group, name, work in chosen]:
                try:
                    outcome = {"result": results([fork])[0]}
                except Unavailable as error:
                    outcome = {"missing": str(error)}
                except Failed as error:
                    outcome = {"failed": str(error)}
                wall_s = time.monotonic() - began
                self.store({"group": group, "name": name, "wall_s": wall_s, **outcome})
                print(f"  {group}: {name} ({wall_s:.1f} s) {_brief(outcome)}", file=sys.stderr)
        finally:
            end_descendants()

    def _is_chosen(self, group: str, name: str) -> bool:
        return name in IDEAL or bool(re.search(self.only or "", f"{group}: {name}"))


def _brief(outcome: dict[str, Any]) -> str:
    values = outcome.get("result", outcome).items()
    return ", ".join(
        f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in values
        if value and isinstance(value, float | int | str)
    )
