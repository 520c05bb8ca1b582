"""The name under which the benchmarks import `CoordinatorProcess`."""

from paceline._launch.processes.coordinator import CoordinatorProcess

Keeper = CoordinatorProcess
