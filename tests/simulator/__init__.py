"""A seeded simulation of a whole run, with the real decision code of the coordinator and workers.

The clock, the network, the launcher and the tensors are stand-ins. A worker's model is the set of
samples that have reached it, so exactly-once can be read off after every commit.
"""

from simulator.faults import FaultPlan, random_run
from simulator.scenario import Script, make_job
from simulator.world import World

__all__ = ["FaultPlan", "Script", "World", "make_job", "random_run"]
