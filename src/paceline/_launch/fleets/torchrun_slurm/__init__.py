"""Workers that torchrun or Slurm's srun has started."""
