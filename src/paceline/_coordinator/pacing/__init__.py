"""How fast each worker is, how long a window lasts, and who is worth having."""
