"""One fold of a run's records, which every display reads."""
