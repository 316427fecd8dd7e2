"""The graphs that cuDNN is asked for, each from the `Problem` of a kernel's C source.

Each function fills a graph of the frontend's. It returns the numerical notes of the engines that
must not run it, and of those that are a last resort.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from gradient_builders.core import DataType
from ortgrad.compiler.kernels.cudnn_frontend import frontend
from ortgrad.compiler.kernels.declarations import Arguments

Notes = tuple[list[Any], list[Any]]

_TYPE_NAMES = {DataType.FLOAT16: "HALF"}  # the others are ONNX's


def data_type(number: int) -> Any:
    return getattr(frontend().data_type, _TYPE_NAMES.get(DataType(number), DataType(number).name))


def to_bits(x: float) -> int:
    """How a float travels among a kernel's arguments."""
    return int(struct.unpack("q", struct.pack("d", x))[0])


def _from_bits(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


class _Operands:
    """Dense tensors. `axes` are ours, in the order in which cuDNN names them."""

    def __init__(self, graph: Any, uids: Mapping[str, int], dtype: int) -> None:
        self._graph, self._uids, self._dtype = graph, uids, dtype

    def input(self, name: str, shape: Sequence[int], axes: Sequence[int], dtype: int = 0) -> Any:
        return self._described(self._graph._make_tensor([1], [1]), name, shape, axes, dtype)

    def output(
        self, y: Any, name: str, shape: Sequence[int], axes: Sequence[int], dtype: int = 0
    ) -> Any:
        return self._described(y.set_output(True), name, shape, axes, dtype)

    def _described(
        self, x: Any, name: str, shape: Sequence[int], axes: Sequence[int], dtype: int
    ) -> Any:
        x.set_name(name).set_uid(self._uids[name])._set_data_type(data_type(dtype or self._dtype))
        x.set_dim([shape[axis] for axis in axes])
        return x.set_stride([math.prod(shape[axis + 1 :]) for axis in axes])


def attention(graph: Any, p: Arguments, uids: Mapping[str, int]) -> Notes:
    operands, layer, batch = _Operands(graph, uids, p["type"]), p["layer"], p["batch"]
    by_head, as_is = (0, 2, 1, 3), (0, 1, 2, 3)
    shapes = {
        "Q": (batch, p["queries"], p["heads"], p["size"]),
        "K": (batch, p["keys"], p["key_heads"], p["size"]),
        "V": (batch, p["keys"], p["key_heads"], p["value_size"]),
    }
    inputs = [operands.input(name, shape, by_head) for name, shape in shapes.items()]
    y_shape = (batch, p["queries"], p["heads"], p["value_size"])
    statistics = "STATISTICS", (batch, p["heads"], p["queries"], 1), as_is, DataType.FLOAT

    options: dict[str, Any] = {"attn_scale": _from_bits(layer["scale"])}
    if layer["ahead"] >= 0:
        options["diagonal_band_right_bound"] = layer["ahead"]
    if layer["behind"] >= 0:
        options["diagonal_band_left_bound"] = layer["behind"] + 1  # it counts the query itself
    if layer["has_bias"]:
        options["bias"] = operands.input("BIAS", p["bias"], as_is)
    if p["has_lengths"]:
        options["use_padding_mask"] = True
        for option, name in (("seq_len_q", "QUERY_LENGTHS"), ("seq_len_kv", "KEY_LENGTHS")):
            options[option] = operands.input(name, (batch, 1, 1, 1), as_is, DataType.INT32)
    if layer["dropout"]:
        state = (operands.input(n, (1, 1, 1, 1), as_is, DataType.INT64) for n in ("SEED", "OFFSET"))
        options["dropout"] = (_from_bits(layer["dropout"]), *state)

    if not p["is_backward"]:
        # Both passes are then spelled out in operations, alike on every version of cuDNN.
        options["implementation"] = frontend().attention_implementation.COMPOSITE
        y, log_sums = graph.sdpa(*inputs, generate_stats=True, **options)
        operands.output(y, "Y", y_shape, by_head)
        operands.output(log_sums, *statistics)
        return [], []
    inputs += [operands.input(name, y_shape, by_head) for name in ("Y", "DY")]
    if layer["wants_d_bias"]:
        options["dBias"] = operands.input("D_BIAS", p["bias"], as_is)
    gradients = graph.sdpa_backward(*inputs, operands.input(*statistics), **options)
    for gradient, (name, shape) in zip(gradients, shapes.items(), strict=True):
        operands.output(gradient, f"D{name}", shape, by_head)
    return [], []


def convolution(graph: Any, p: Arguments, uids: Mapping[str, int]) -> Notes:
    """cuDNN finds the number of groups from the channels of the input and of the filter."""
    operands, layer, rank = _Operands(graph, uids, p["type"]), p["layer"], p["layer"]["axes"] + 2
    axes, result = (0, rank - 1, *range(1, rank - 1)), list(uids)[layer["result"]]
    function, names = {
        "Y": (graph.conv_fprop, "XW"),
        "X": (graph.conv_dgrad, "YW"),
        "W": (graph.conv_wgrad, "XY"),
    }[result]
    inputs = [operands.input(name, p[name.lower()][:rank], axes) for name in names]
    pads, strides, dilations = (layer[n][: rank - 2] for n in ("pads", "strides", "dilations"))
    y = function(*inputs, padding=pads, stride=strides, dilation=dilations)
    operands.output(y, result, p[result.lower()][:rank], axes)

    notes = frontend().numerical_note
    refused = [notes.DOWN_CONVERT_INPUTS]
    if p["type"] == DataType.FLOAT and not layer["allows_tf32"]:
        refused.append(notes.TENSOR_CORE)
    return refused, [notes.NONDETERMINISTIC, notes.REDUCED_PRECISION_REDUCTION]
