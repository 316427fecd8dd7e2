"""Running one real kernel. A session opens even on a card for which the wheel has no code."""

from dataclasses import replace

import numpy as np
import onnx.parser

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import cudart, diagnosis, failures
from ortgrad.runtime.device import Device, choose_device
from ortgrad.runtime.diagnosis import Diagnosis, Problem
from ortgrad.runtime.session import Session

_PROBE = """
<ir_version: 10, opset_import: ["" : 21]>
probe (float[4] x) => (float[4] y) { y = Mul(x, x) }
"""


def diagnose(device: str | None = None) -> Diagnosis:
    """Describe the runtime, its providers and what is wrong with them.

    With a `device` that is a GPU, or "auto" where there is one, a kernel is run on it too.
    """
    found = diagnosis.of_installation()
    if device is None or found.cuda_problem:
        return found
    chosen = choose_device(device)
    return replace(found, cuda_problem=kernel_problem(chosen)) if chosen.kind == "cuda" else found


def kernel_problem(device: Device) -> Problem | None:
    """Why one of the runtime's own kernels does not run on this device, if it does not."""
    try:
        with device.current():  # for the session's destructor too
            model = onnx.parser.parse_model(_PROBE)
            Session(model, device, threads=1).run({"x": np.ones(4, np.float32)})
    except OrtgradError as error:
        if failures.NO_KERNEL_IMAGE not in str(error):
            return Problem(f"No kernel runs on {device}. {error}", "Check it with nvidia-smi.")
        card = f"{device} is sm_{cudart.compute_capability(device.index)}."
        return Problem(f"{card} {failures.NO_CODE}", failures.GET_CODE)
    return None
