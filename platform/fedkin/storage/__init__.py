"""What is written to disk: atomic files, their formats, packs of tensors and checkpoints."""
