"""A user's torch module, as fedkin understands it: its layers, its logits and its habits."""
