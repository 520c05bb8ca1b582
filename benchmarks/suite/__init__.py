"""The parts of `run.py`.

A trainer is one way to train: a function in `paceline_runs`, `baselines` or `torchft_baselines`.
A case (`cases/`) gives several trainers the same `Trial`, and turns their results into table rows.
"""
