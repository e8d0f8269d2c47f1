"""Reads checkpoints and converts them to Orbax. This is the only code that knows Hugging Face tensor names."""

from checkpoints_convert.conversion import convert

__all__ = ["convert"]
