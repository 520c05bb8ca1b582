"""How the cohort trains during an epoch."""
