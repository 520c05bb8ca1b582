"""Every decision of a run, as `(event, now) -> effects`. `core.Coordinator` is the way in."""
