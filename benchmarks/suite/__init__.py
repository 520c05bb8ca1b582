"""The parts of `run.py`.

A case (`cases/`) sets contestants (`peers`, `torchft_peers`, `paced`) the same `Trial`, and turns
their results into rows of the table.
"""
