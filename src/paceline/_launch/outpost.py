"""The name under which the benchmarks import `network.relayed`."""

from paceline._launch.network import relayed as relayed
