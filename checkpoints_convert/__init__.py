"""Reads Hugging Face checkpoints. This is the only code that knows their tensor names."""
