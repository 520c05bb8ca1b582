"""A seeded simulation of a whole run around the real coordinator.

The clock, the network, the launcher and the workers are fakes. A worker's model is the set of
samples that have reached it, so exactly-once can be read off after every commit.
"""

from simulator.faults import FaultPlan, random_run
from simulator.scenario import Script, make_job
from simulator.world import World

__all__ = ["FaultPlan", "Script", "World", "make_job", "random_run"]
