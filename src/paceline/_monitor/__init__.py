"""Measures workers, sums up a run's records, and shows them: in a terminal, a page or a file."""
