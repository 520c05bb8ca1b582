"""Readers of the record stream."""
