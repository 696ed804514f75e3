"""What comes from Hugging Face: a pretrained model's tokenizer or image processor, and its frozen network."""
