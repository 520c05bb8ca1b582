"""A worker process: the step driver, and its side of the protocol."""
