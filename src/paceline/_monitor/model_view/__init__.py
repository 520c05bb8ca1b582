"""Looks inside a model: its modules, the data flow between them, their times and their outputs."""
