"""`Run`, `Epoch`, `fit` and `Monitor`: thin layers over the step driver and the records."""
