"""Which hosts a run has and how to reach them, from a file or from Python. It contacts nobody."""
