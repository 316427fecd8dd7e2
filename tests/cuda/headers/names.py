"""The makers' names for what we call otherwise."""

import re

from tests.cuda.headers.compiler import Assertion, identifiers

FUNCTION = r"(?:cu|cuda|cublas|cudnn|nvrtc)[A-Z]\w+"
_CONSTANT = r"(?:CU|CUDA|CUBLAS|CUDNN|NVRTC|ORT|ONNX)_\w+|(?:cuda|Ort|kDL)[A-Z]\w+"

_ONNX = "ONNX_TENSOR_ELEMENT_DATA_TYPE_"
_IN_ANY_FILE = {"HALF": f"{_ONNX}FLOAT16", "BFLOAT": f"{_ONNX}BFLOAT16"}
_BY_FILE = {
    "launch.h": {"LaunchKernel": "cuLaunchKernel"},
    "cublas.h": {"CublasGemmEx": "cublasGemmEx"},
    "nvidia.py": {"DlInfo": "Dl_info"},
    "cudart.py": {
        "HOST_TO_DEVICE": "cudaMemcpyHostToDevice",
        "DEVICE_TO_HOST": "cudaMemcpyDeviceToHost",
        "DEVICE_TO_DEVICE": "cudaMemcpyDeviceToDevice",
        "CAPABILITY_MAJOR": "cudaDevAttrComputeCapabilityMajor",
        "CAPABILITY_MINOR": "cudaDevAttrComputeCapabilityMinor",
        "OUT_OF_MEMORY": "cudaErrorMemoryAllocation",
    },
    "stream.py": {
        "NON_BLOCKING": "cudaStreamNonBlocking",
        "WITHOUT_TIMING": "cudaEventDisableTiming",
    },
    "dlpack.py": {
        "DEVICE_CODES[cpu]": "kDLCPU",
        "DEVICE_CODES[cuda]": "kDLCUDA",
        "PINNED_HOST": "kDLCUDAHost",
        **{f"TYPE_CODES[int{bits}]": "kDLInt" for bits in (8, 16, 32, 64)},
        **{f"TYPE_CODES[uint{bits}]": "kDLUInt" for bits in (8, 16, 32, 64)},
        **{f"TYPE_CODES[float{bits}]": "kDLFloat" for bits in (16, 32, 64)},
        "TYPE_CODES[bfloat16]": "kDLBfloat",
        "TYPE_CODES[bool]": "kDLBool",
        **{field: f"device.{field}" for field in ("device_type", "device_id")},
        **{field: f"dtype.{field}" for field in ("code", "bits", "lanes")},
    },
    "libraries.c": {
        "CUDNN_BAD_PARAM": "CUDNN_STATUS_BAD_PARAM",
        "CUDNN_NOT_SUPPORTED": "CUDNN_STATUS_NOT_SUPPORTED",
        "INT64": "CUDNN_TYPE_INT64",
        "HEURISTIC_RESULTS": "CUDNN_ATTR_ENGINEHEUR_RESULTS",
        "CONFIGURED_ENGINE": "CUDNN_ATTR_ENGINECFG_ENGINE",
        "SHARED_MEMORY_USED": "CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED",
        "WORKSPACE_SIZE": "CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE",
        "ENGINE_COUNT": "CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT",
        "ENGINE_INDEX": "CUDNN_ATTR_ENGINE_GLOBAL_INDEX",
    },
    "cublas.c": {
        "INVALID_VALUE": "CUBLAS_STATUS_INVALID_VALUE",
        "NOT_SUPPORTED": "CUBLAS_STATUS_NOT_SUPPORTED",
    },
    "driver.cc": {
        "INVALID_VALUE": "CUDA_ERROR_INVALID_VALUE",
        "BARRIER_MISSED": "CUDA_ERROR_LAUNCH_FAILED",
    },
}

# Numbers that no header names: above all the limits, sizes and versions that we choose.
_OURS = (
    r"(MOST|MAX|SMALLEST|OLDEST)(_\w+)?|\w+_BYTES|ALIGNMENT|API_VERSION"
    r"|MAJOR|MULTIPROCESSORS|WARP"  # of the pretend card
    r"|LEGACY_DEFAULT_STREAM"  # the Python array API's number for it
    r"|IN_WORKSPACE"  # a bare number in cuDNN's frontend too
)


def theirs(file, name):
    """The maker's name for something of ours, or ours if there is no other."""
    name = name.removeprefix("_")
    otherwise = f"{_ONNX}{name}" if f"{_ONNX}{name}" in identifiers() else name
    return (_IN_ANY_FILE | _BY_FILE.get(file, {})).get(name, otherwise)


def constants(file, values, *, calls_out):
    """Assertions about the numbers in a file. If it `calls_out`, each must be accounted for."""
    for name, value in values.items():
        real = theirs(file, name)
        is_theirs = real != name.removeprefix("_") or re.fullmatch(_CONSTANT, real)
        if is_theirs or (calls_out and not re.fullmatch(_OURS, real)):
            yield Assertion(f"{file}: {name}", f"long({real}) == ({value})")
