"""All that ortgrad knows about single operators.

`core` is what rules are written with, and `catalogue` holds them all.
"""

from gradient_builders.errors import OrtgradError

__all__ = ["OrtgradError"]
