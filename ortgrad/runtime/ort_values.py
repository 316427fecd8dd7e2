"""The runtime's own `OrtValue`, for callers that still speak in it."""

from typing import Any

import numpy as np
import onnxruntime as ort

from ortgrad.runtime.device import Device


def is_ort_value(value: object) -> bool:
    return isinstance(value, ort.OrtValue)


def as_ort_value(array: np.ndarray, device: Device) -> Any:
    return ort.OrtValue.ortvalue_from_numpy(array, device.kind, device.index)
