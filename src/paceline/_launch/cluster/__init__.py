"""Describes a run's hosts and how to reach them, from a cluster file or from Python."""
