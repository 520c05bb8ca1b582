"""How the committed model changes: workers exchange tensors, and are then told to apply them."""
