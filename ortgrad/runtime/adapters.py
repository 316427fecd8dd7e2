"""The runtime's own file of adapters, which `onnxruntime.LoraAdapter` loads."""

from collections.abc import Mapping

import numpy as np
import onnxruntime as ort

from gradient_builders.errors import OrtgradError
from ortgrad.files import StrPath, replacing
from ortgrad.runtime.buffer import as_buffer
from ortgrad.runtime.failures import FAILURES


def write_adapter(inputs: Mapping[str, np.ndarray], path: StrPath) -> None:
    if not hasattr(ort, "AdapterFormat"):
        raise OrtgradError(f"onnxruntime {ort.__version__} has no adapters. Upgrade it to 1.20.")
    buffers = {name: as_buffer(array) for name, array in inputs.items()}
    adapter = ort.AdapterFormat()
    adapter.set_parameters({name: ort.OrtValue(buffer.native) for name, buffer in buffers.items()})
    with replacing(path) as temporary:
        try:
            adapter.export_adapter(str(temporary))
        except FAILURES as error:
            raise OSError(str(error)) from error
