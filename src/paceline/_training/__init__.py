"""Everything that runs in a worker and needs torch."""
