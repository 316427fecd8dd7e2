"""How a model's inputs are prepared and its outputs are read: one record, reader and writer."""

from ortgrad.settings.reader import read_settings, with_options
from ortgrad.settings.record import Job, Settings, TextSettings

__all__ = ["Job", "Settings", "TextSettings", "read_settings", "with_options"]
