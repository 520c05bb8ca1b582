"""Rounds of training: lease, train, reduce, commit."""
