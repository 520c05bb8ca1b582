"""The name under which the benchmarks import `processes.children.describe_exit`."""

from paceline._launch.processes.children import describe_exit as describe_exit
