"""Differentiate and train exported ONNX models.

docs/api.md lists the public names. Everything else is private, and may change in any release.
"""

import os

import lazy_loader

from ortgrad.version import __version__ as __version__

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before anything imports the runtime

# Names load on first use, so that `ortgrad --help` does not wait for onnx and its runtime.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
