"""Studies a user's torch module: its layers, its logits, its head and its side effects."""
