"""Finds the user's script, and runs it in a worker process."""
