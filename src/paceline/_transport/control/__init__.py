"""Both ends of the control link: a worker's, and the coordinator's process and shell."""
