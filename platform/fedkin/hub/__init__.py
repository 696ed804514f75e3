"""Loads pretrained models from Hugging Face: their tokenizers, processors and frozen networks."""
