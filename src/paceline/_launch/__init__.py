"""Starts and watches the processes of a run. It never imports torch or touches CUDA."""
