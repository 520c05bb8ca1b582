"""The vocabulary that every other package shares. It does no I/O."""
