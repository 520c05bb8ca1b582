"""The model's tensors, their committed copies, the optimizers and the schedulers."""
