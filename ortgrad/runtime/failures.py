"""The runtime's exceptions, put in words for users."""

import re

from onnxruntime.capi import _pybind_state as native

from gradient_builders.errors import OrtgradError, plain

# The runtime has one class per status code, with no common base, and raises built-in ones too.
FAILURES: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    *(c for c in vars(native).values() if isinstance(c, type) and issubclass(c, Exception)),
)

_STATUS = r"\[ONNXRuntimeError\] : \d+ : \w+ : |Error in execution: "
_SOURCE_LINE = r"\S+\.(?:cc|cpp|cu|h):\d+ "
_SIGNATURE = r"(?:[\w:<>*&,]+ )*?\S*onnxruntime::\S*?\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ "
_NOISE = re.compile(f"{_STATUS}|{_SOURCE_LINE}(?:{_SIGNATURE})?")

NO_KERNEL_IMAGE = "no kernel image is available"  # CUDA's words
NO_CODE = "The installed onnxruntime-gpu has no code for this card."
GET_CODE = "Install a release that supports the card, or build ONNX Runtime for it."

# CUDA's words for the errors that end a context. It reports them from every later call.
_FAULTS = (
    "illegal memory access|illegal instruction|misaligned address|device-side assert"
    "|unspecified launch failure|launch timed out|hardware stack error|uncorrectable ECC error"
)
# Those of the runtime's arena, without a limit and with one; of CUDA; of cuBLAS and cuDNN.
_NO_MEMORY = "Failed to allocate memory|smaller than requested bytes|out of memory|ALLOC\\w*_FAILED"

_REMEDIES = {
    NO_KERNEL_IMAGE: f"{NO_CODE} {GET_CODE}",
    "not a registered function/op": "If it is a custom operator, give its library as custom_ops.",
    "Could not find an implementation": "The runtime has no kernel for it with these types.",
    _NO_MEMORY: "Try a smaller batch, or recomputation.",
    _FAULTS: (
        "The GPU faulted, perhaps in earlier work, and this process cannot use it again. To find "
        "the node, run with CUDA_LAUNCH_BLOCKING=1 and without cuda_graph."
    ),
    "Unsupported model IR version": "Upgrade onnxruntime, or export with an older version.",
}


def reason(error: Exception) -> str:
    """The runtime's message on one printable line, without its C++ files and signatures."""
    return plain(" ".join(_NOISE.sub("", str(error)).split()))


def with_remedy(text: str) -> str:
    """An error of the runtime or of CUDA as a sentence, followed by what to do about it."""
    remedies = (advice for sign, advice in _REMEDIES.items() if re.search(sign, text))
    return " ".join([f"{text.rstrip('.')}.", *remedies])


def failure(action: str, error: Exception) -> OrtgradError:
    return OrtgradError(f"ONNX Runtime could not {action}: {with_remedy(reason(error))}")
