"""Moves tensors between workers."""
