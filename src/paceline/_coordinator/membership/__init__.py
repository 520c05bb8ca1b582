"""Workers joining, leaving and dying."""
