"""The checkpoint format, and saving and resuming with it."""
