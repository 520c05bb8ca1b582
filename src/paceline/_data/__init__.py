"""Turns the script's loader and a lease of positions into batches."""
