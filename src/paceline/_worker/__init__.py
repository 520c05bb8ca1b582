"""A worker process: the step driver, and the worker's side of the protocol.

`driver`, `session` and `strategies` make the decisions, and reach the world only through a
`WorkerContext`, so the simulator runs them as they are. `runtime` gives them the real world.
"""
