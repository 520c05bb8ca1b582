"""Workers on the hosts of a cluster file, each host behind an ssh connection."""
