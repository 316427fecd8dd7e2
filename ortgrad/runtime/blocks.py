"""Finding out whether the CPU has the runtime's blocked convolution kernels."""

import platform
from functools import cache

import numpy as np
import onnx.parser

from gradient_builders.errors import OrtgradError
from ortgrad.runtime.session import Session

_PROBE = """
<ir_version: 10, opset_import: ["" : 21, "com.microsoft.nchwc" : 1]>
probe (float[1, 4, 1, 1] x) => (float[1, ?, 1, 1] y) { y = com.microsoft.nchwc.ReorderInput(x) }
"""


@cache
def channel_block() -> int:
    """How many channels those kernels keep together, or 0 if they should not be used."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return 0  # other processors have other kernels, which ortgrad's use is not tested on
    try:
        session = Session(onnx.parser.parse_model(_PROBE), threads=1)
        return int(session.run({"x": np.zeros((1, 4, 1, 1), np.float32)})["y"].shape[1])
    except OrtgradError:
        return 0
