"""The ways to get workers started: on this host, over ssh, by torchrun or Slurm, on Ray."""
