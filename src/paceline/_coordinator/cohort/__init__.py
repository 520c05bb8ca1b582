"""What is known of each present worker: its status, its speed, and whether it is sidelined."""
