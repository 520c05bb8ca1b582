"""The run folder on disk, without torch: its name, its lock and its checkpoints' files."""
