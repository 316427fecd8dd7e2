"""How a model's inputs are prepared and its outputs are read: one record, reader and writer."""

from ortgrad.settings.files import Files
from ortgrad.settings.options import with_options
from ortgrad.settings.record import Job, Settings, TextSettings
from ortgrad.settings.stored import read_settings

__all__ = ["Files", "Job", "Settings", "TextSettings", "read_settings", "with_options"]
