"""The floor under a step: its matrix products alone, at the best rate that this machine shows."""

import math
import timeit

import onnx.parser
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ortgrad.runtime import Session, as_buffer
from scripts.benchmark.engines import THREADS, Eager
from scripts.benchmark.workloads import Workload

_PRODUCT = """<ir_version: 10, opset_import: ["" : 21]>
g (float[n, n] a, float[n, n] b) => (float[n, n] y) { y = MatMul(a, b) }"""


def best_rate() -> float:
    """Floating-point operations per second in a large matrix product, in the faster library."""
    torch.set_num_threads(THREADS)
    size = 1536
    a, b, product = torch.randn(3, size, size)
    session = Session(onnx.parser.parse_model(_PRODUCT), threads=THREADS)
    binding = session.bind({"a": a, "b": b}, {"y": as_buffer(product)})
    calls = (lambda: torch.mm(a, b, out=product), binding.run)
    return 2 * size**3 / min(min(timeit.repeat(call, number=1, repeat=20)) for call in calls)


def count_flops(workload: Workload) -> int:
    """The operations in the matrix products and convolutions of one step."""
    engine = Eager(workload, "cpu")
    engine.prepare()
    rules = {torch.ops.aten.convolution_backward: _convolution_backward}
    # PyTorch's fused LSTM and attention kernels hide their products from the counter.
    with (
        torch.backends.mkldnn.flags(enabled=not _is_recurrent(engine.module), allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=rules) as counter,
    ):
        engine.loss(*map(torch.from_numpy, workload.batches()[0].values())).backward()
    return counter.get_total_flops()


def _is_recurrent(module: torch.nn.Module) -> bool:
    return any(isinstance(layer, torch.nn.RNNBase) for layer in module.modules())


def _convolution_backward(output_shape, input_shape, weight_shape, *arguments, **_) -> int:
    """Each gradient costs one forward pass. PyTorch's own count overlooks groups."""
    needs_input, needs_weight, _ = arguments[-1]
    return 2 * math.prod(output_shape) * math.prod(weight_shape[1:]) * (needs_input + needs_weight)
