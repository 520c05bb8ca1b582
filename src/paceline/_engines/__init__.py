"""Runs under torchrun and Slurm, which start the workers themselves, and on Ray."""
