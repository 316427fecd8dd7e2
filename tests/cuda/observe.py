"""What the CUDA provider does with a model, seen under the stand-ins.

python -m tests.cuda.observe placement MODEL...     exits with 1 if any has a Memcpy node
python -m tests.cuda.observe kernels [OPERATOR...]  the CUDA kernels of opset 21, with types
"""

import ctypes
import os
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi import _pybind_state

from ortgrad.runtime import Session, choose_device

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@dataclass
class Placement:
    cuda: Counter  # nodes by operator, as assigned: the last fusions come later
    cpu: Counter  # shape arithmetic here is normal, and free
    copies: list[str]  # one line for each Memcpy node, with the nodes on its two sides

    def __str__(self):
        head = (
            f"{self.cuda.total()} nodes on CUDA, {len(self.copies)} copies, CPU: {dict(self.cpu)}"
        )
        return "\n  ".join([head, *self.copies])


def placement(model, **session_options):
    """Where an ortgrad `Session` puts the nodes of an `ir.Model` or a `ModelProto`."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(Path(folder, "placed.onnx"))
        config = {
            "session.record_ep_graph_assignment_info": "1",
            "session.optimized_model_external_initializers_file_name": "weights",
        }
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        with mock.patch.object(ort, "SessionOptions", return_value=options):
            session = Session(model, "cuda", threads=1, **session_options)
        placed = ir.from_proto(
            onnx.load(options.optimized_model_filepath, load_external_data=False)
        )
    nodes = defaultdict(Counter)
    for part in session.native.get_provider_graph_assignment_info():
        nodes[part.ep_name].update(node.op_type for node in part.get_nodes())
    copies = [_describe(n) for n in placed.graph.all_nodes() if n.op_type.startswith("Memcpy")]
    return Placement(nodes[CUDA], nodes[CPU], copies)


def _describe(copy):
    def names(nodes):
        return ", ".join(f"{node.op_type} {node.name!r}" for node in nodes) or "the graph's edge"

    return f"{names(copy.predecessors())} -> {copy.op_type} -> {names(copy.successors())}"


class Call(NamedTuple):
    kind: str
    bytes: int
    device: int
    stream: int  # 0 for the default stream, and where none applies
    name: str  # of the function or the kernel; for a fault, what was wrong


KINDS = {
    "upload", "download", "copy", "other_copy", "fill",  # copy: within a device; other: the host
    "allocate", "free", "pin", "unpin",
    "launch", "library_call",  # of the runtime's own kernels; of cuBLAS and cuDNN
    "event", "wait", "stream_wait",  # its recording; by the host; by a stream
    "capture", "end_capture", "replay", "set_device", "fault",
}  # fmt: skip


class Trace:
    """Calls to CUDA, in order. Each kind is also an attribute: the sizes of those calls."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, kind):
        if kind not in KINDS:
            raise AttributeError(kind)
        return [call.bytes for call in self.of(kind)]

    def of(self, *kinds):
        return [call for call in self.calls if call.kind in kinds]

    @property
    def devices(self):
        return {call.device for call in self.calls}


@contextmanager
def trace():
    """Yields a `Trace`, which is filled in when the block ends."""
    seen = Trace()
    with tempfile.NamedTemporaryFile("r") as file:
        with mock.patch.dict(os.environ, CUDA_STAND_INS_TRACE=file.name):
            yield seen
        for line in file:
            kind, *numbers, name = line.rstrip().split(maxsplit=4)
            seen.calls.append(Call(kind, *map(int, numbers), name))


def stand_ins():
    """Their functions, to call as another library would: `stand_ins().cudaSetDevice(1)`."""
    return ctypes.CDLL(str(Path(os.environ["CUDA_STAND_INS"], "libstand-ins.so")))


def faults():
    """How many calls the stand-ins have refused in this process."""
    return ctypes.c_int.in_dll(stand_ins(), "stand_in_faults")


@contextmanager
def finding_races(*written_by_kernels):
    """Within it, copies and kernels that could overlap on a GPU and must not are faults."""
    stand_ins().stand_in_find_races(True)
    for buffer in written_by_kernels:
        place = ctypes.c_void_p(buffer.address), ctypes.c_size_t(buffer.nbytes)
        stand_ins().stand_in_kernels_write(*place)
    try:
        yield
    finally:
        stand_ins().stand_in_find_races(False)


def is_busy():
    """Whether work has been queued within `finding_races` that the host has not waited for."""
    return stand_ins().stand_in_unfinished_accesses() > 0


@contextmanager
def faulting(launch=1):
    """That launch from now reads out of bounds, and all later calls fail until the block ends."""
    countdown = ctypes.c_int.in_dll(stand_ins(), "stand_in_launches_until_fault")
    countdown.value = launch
    try:
        yield
    finally:
        countdown.value, faults().value = -1, 0
        stand_ins().cudaGetLastError()


def kernels(opset=21):
    """{operator: {type parameter: types}}. Operators of other domains are "domain::Name"."""
    choose_device("cuda")
    found = defaultdict(lambda: defaultdict(set))
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider == CUDA and (kernel.domain or _serves(kernel, opset)):
            types = found[f"{kernel.domain}::{kernel.op_name}".removeprefix("::")]
            for parameter, names in kernel.type_constraints.items():
                types[parameter].update(n[7:-1] for n in names if n.startswith("tensor("))
    return {operator: dict(types) for operator, types in sorted(found.items())}


def _serves(kernel, opset):
    """A range with an open end does not reach past the operator's next version."""
    first, last = kernel.version_range
    if last < 2**31 - 1 or not onnx.defs.has(kernel.op_name, opset):
        return first <= opset <= last
    return first == onnx.defs.get_schema(kernel.op_name, opset).since_version


def main(command=None, *arguments):
    if command == "placement":
        placements = {path: placement(ir.load(path)) for path in arguments}
        for path, placed in placements.items():
            print(f"{path}: {placed}")
        return any(placed.copies for placed in placements.values())
    if command == "kernels":
        found = kernels()
        for operator in arguments or found:
            types = [f"{p}: {' '.join(sorted(t))}" for p, t in found.get(operator, {}).items()]
            print(operator, "; ".join(types) if operator in found else "has no CUDA kernel")
        return 0
    return __doc__


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))


def report_bytes(precision):
    """The loss, its weight, the learning rate, the sum that decides a skip, and fp16's flag."""
    return 20 if precision == "fp16" else 16
