"""How much work each worker gets, and how long a window lasts."""
