"""ONNX Runtime's telemetry, which is off unless the user sets ORT_DISABLE_TELEMETRY=0.

The runtime reads that variable when it is imported, so `import ortgrad` gives it its default.
"""

import os

import onnxruntime as ort


def is_on() -> bool:
    return os.environ.get("ORT_DISABLE_TELEMETRY") == "0"


# For a program that imported the runtime first, and for Windows builds that ignore the variable.
if not is_on():
    ort.disable_telemetry_events()
