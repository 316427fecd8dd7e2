"""cuDNN's execution, on the host. The real cuDNN makes each plan, and this computes the graph that
the plan holds: operation by operation, from its strides and the pointers that it is given."""

import ctypes
import itertools
import json
import math
import traceback
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p

import ml_dtypes
import numpy as np

from scripts import described_card

JSON, UIDS, POINTERS, WORKSPACE = 405, 1000, 1001, 1003
LEFT, RIGHT = "leftBoundDesc", "shiftRightBoundDesc"
TYPES = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BFLOAT16": ml_dtypes.bfloat16,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOLEAN": np.bool_,
}
POINTWISE = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "EXP": np.exp,
    "LOG": np.log,
    "IDENTITY": lambda x: x,
    "CMP_LT": np.less,
    "CMP_LE": np.less_equal,
    "CMP_GT": np.greater,
    "CMP_GE": np.greater_equal,
    "LOGICAL_AND": np.logical_and,
    "BINARY_SELECT": lambda x, b, t: np.where(t, x, b),
}

planned = []  # each problem, as it was asked for
descriptors, engine_bytes, numbers = {}, {}, itertools.count(1)


def plan(host, problem, architecture, **card):
    planned.append(problem)
    record = described_card.plan(host, problem, architecture)
    own = record["workspace_size"] - record["fe_workspace_size"]
    engine_bytes[record["cudnn_backend_data"]] = own
    return record


class Tensors:
    """A graph's tensors by name. Virtual ones are never stored, so their strides mean nothing."""

    def __init__(self, graph, pointers):
        self.described = {t["name"]: t for t in graph["tensors"]}
        self.arrays = {}
        for name, t in self.described.items():
            dtype = np.dtype(TYPES[t["dataType"].removeprefix("CUDNN_DATA_")])
            if t["isVirtual"]:
                self.arrays[name] = np.empty(t["dim"], dtype)
                continue
            address, steps = pointers.pop(int(name)), [n * dtype.itemsize for n in t["stride"]]
            assert address and address % t["ptrAlignment"] == 0, f"tensor {name} is misaligned"
            size = dtype.itemsize + sum((n - 1) * s for n, s in zip(t["dim"], steps, strict=True))
            memory = (ctypes.c_char * size).from_address(address)
            self.arrays[name] = np.ndarray(t["dim"], dtype, memory, strides=steps)
        assert not pointers, f"{pointers} are bound to nothing"

    def __getitem__(self, name):
        x = self.arrays[name]
        return x if x.dtype.kind in "ib" else x.astype(np.float32)

    def __setitem__(self, name, value):
        self.arrays[name][...] = value


def compute(node, tensors):
    """The name of the node's result, and its value."""
    kind = node["operation"].removeprefix("CUDNN_BACKEND_OPERATION_").removesuffix("_DESCRIPTOR")
    if kind.startswith("CONVOLUTION"):
        return convolution(kind, node, tensors)
    if kind == "MATMUL":
        return node["matC"], matmul(node, tensors)
    shape = tensors.described[node["Y"]]["dim"]
    match kind, node.get("pointwiseMode", "").removeprefix("CUDNN_POINTWISE_"):
        case "POINTWISE", "GEN_INDEX":
            y = np.indices(shape, sparse=True)[node["axis"]]
        case "POINTWISE", mode:
            y = POINTWISE[mode](*(tensors[node[port]] for port in "XBT" if port in node))
        case "REDUCTION", _:
            x = tensors[node["X"]]
            split = [m for n, kept in zip(x.shape, shape, strict=True) for m in (kept, n // kept)]
            reduce = {"ADD": np.sum, "MAX": np.max}[node["reductionOp"].rpartition("_")[2]]
            y = reduce(x.reshape(split), axis=tuple(range(1, 2 * x.ndim, 2)))
        case "RESHAPE", _:
            before, after = (tensors.described[node[port]]["stride"] for port in "XY")
            assert before[2:] == after[:1:-1], "it is no transpose"
            y = tensors[node["X"]].swapaxes(2, 3)
        case "DIAGONAL_BAND_MASK", _:
            y = np.where(in_band(node, shape, tensors), tensors[node["X"]], tensors[node["B"]])
        case "SOFTMAX", _:
            log_sums = np.logaddexp.reduce(tensors[node["X"]].astype(np.float64), -1, keepdims=True)
            tensors[node["statsDesc"]] = log_sums
            y = np.exp(tensors[node["X"]] - log_sums)
        case "RNG", _:
            seeds = [tensors[node[port]].item() % 2**64 for port in ("seedTensor", "offset")]
            y = np.random.default_rng(seeds).random(shape) < round(
                node["bernoulli_dist_probability"], 6
            )
        case _:
            raise NotImplementedError(node)
    return node["Y"], y


def in_band(node, shape, tensors):
    assert node.keys() - {"operation", "X", "B", "Y", "comparisonMode"} <= {LEFT, RIGHT}, node
    compare = POINTWISE[node["comparisonMode"].removeprefix("CUDNN_POINTWISE_")]
    *_, query, key = np.indices(shape, sparse=True)
    if LEFT in node:
        return compare(key + tensors[node[LEFT]], query)
    return compare(query + (tensors[node[RIGHT]] if RIGHT in node else 0), key)


def matmul(node, tensors):
    """Groups of heads share an operand. An override is a length for each item of the batch."""

    def cut(x, port, axis):
        if port not in node:
            return x
        return np.where(np.indices(x.shape, sparse=True)[axis] < tensors[node[port]], x, 0)

    heads = tensors.described[node["matC"]]["dim"][1]
    a, b = (
        np.repeat(x := tensors[node[port]], heads // x.shape[1], 1) for port in ("matA", "matB")
    )
    product = cut(a, "kOverride", 3) @ cut(b, "kOverride", 2)
    return cut(cut(product, "mOverride", 2), "nOverride", 3)


def convolution(kind, node, tensors):
    import torch

    names = [node.get(port) or node[f"d{port}"] for port in "XWY"]
    x, w, y = (torch.from_numpy(tensors[name]) for name in names)
    assert (node["mode"], node["alpha"], node["beta"]) == ("CUDNN_CROSS_CORRELATION", 1, 0)
    assert all(
        math.prod(t.shape[1:2]) == 1 or tensors.described[n]["stride"][1] == 1
        for t, n in zip((x, w, y), names, strict=True)
    ), "the channels are not last"
    window = node["stride"], node["pad"], node["dilation"], False, [0], x.shape[1] // w.shape[1]
    if kind == "CONVOLUTION_FORWARD":
        return names[2], torch.convolution(x, w, None, *window).numpy()
    wanted = [kind.endswith("DATA"), kind.endswith("FILTER"), False]
    gradients = torch.ops.aten.convolution_backward(y, x, w, None, *window, wanted)
    return names[wanted.index(True)], gradients[wanted.index(True)].numpy()


def execute(handle, plan, pack):
    text, given = descriptors[plan][JSON], descriptors[pack]
    ctypes.memset(given[WORKSPACE][0], 0xFF, engine_bytes[text])  # as if the engine had used it
    graph = json.loads(text)["operationGraph"]
    tensors = Tensors(graph, dict(zip(given[UIDS], given[POINTERS], strict=True)))
    with np.errstate(all="ignore"):
        for node in graph["nodes"]:
            name, value = compute(node, tensors)
            tensors[name] = value


def create(kind, descriptor):
    descriptor[0] = number = next(numbers)
    descriptors[number] = {}


def set_attribute(descriptor, name, kind, count, values):
    if name == JSON:
        descriptors[descriptor][name] = ctypes.string_at(values, count - 1).decode()
    else:
        descriptors[descriptor][name] = list((c_int64 * count).from_address(values))


def zero(*arguments):
    arguments[-1][0] = 0


def _callback(function, *types):
    def call(*arguments):
        try:
            function(*arguments)
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    return ctypes.CFUNCTYPE(c_int, *types)(call)


FUNCTIONS = {
    "cuCtxGetDevice": _callback(zero, POINTER(c_int)),
    "cuStreamIsCapturing": _callback(zero, c_void_p, POINTER(c_int)),
    "cudnnBackendCreateDescriptor": _callback(create, c_int, POINTER(c_void_p)),
    "cudnnBackendSetAttribute": _callback(set_attribute, c_void_p, c_int, c_int, c_int64, c_void_p),
    "cudnnBackendFinalize": _callback(descriptors.__getitem__, c_void_p),
    "cudnnBackendExecute": _callback(execute, c_void_p, c_void_p, c_void_p),
    "cudnnBackendDestroyDescriptor": _callback(descriptors.pop, c_void_p),
    "cudnnGetLastErrorString": _callback(lambda *_: None, c_void_p, c_size_t),
}


def address(name):
    return ctypes.cast(FUNCTIONS[name], c_void_p).value
