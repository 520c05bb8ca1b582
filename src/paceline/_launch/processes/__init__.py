"""The processes that a launcher or an agent starts: their lifetime and their output."""
