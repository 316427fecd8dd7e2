"""All that ortgrad knows about single operators."""

from gradient_builders.errors import OrtgradError, quoted

__all__ = ["OrtgradError", "quoted"]
