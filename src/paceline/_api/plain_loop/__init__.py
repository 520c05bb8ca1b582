"""`Monitor`, for a training loop that is not a `Run`."""
