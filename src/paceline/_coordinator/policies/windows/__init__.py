"""The policies that train apart for a window and then merge: lease, train, reduce, commit."""
