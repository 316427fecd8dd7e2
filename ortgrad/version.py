"""The version, apart from `ortgrad/__init__.py` so that every layer may import it."""

__version__ = "0.2.0"
