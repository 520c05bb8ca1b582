"""Carries messages between workers and the coordinator, and runs the coordinator's process."""
