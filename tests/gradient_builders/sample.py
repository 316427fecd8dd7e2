"""One row of the table of samples."""

import zlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper


def floats(*shape, low=-2.0, high=2.0, salt=0):
    """Shuffled values, evenly spaced: up to 100 are far enough from each other and from 0 that
    finite differences cross no kink. Another `salt` gives another order and offset."""
    rng = np.random.default_rng([zlib.crc32(repr((shape, low, high)).encode()), salt])
    count = int(np.prod(shape))
    slots = max(count + count % 2, 2)
    grid = low + (high - low) * (np.arange(slots) + rng.uniform(0.42, 0.58)) / slots
    return rng.permutation(grid)[:count].reshape(shape).astype(np.float32)


def positive(*shape, salt=0):
    return floats(*shape, low=0.5, high=2.5, salt=salt)


@dataclass
class Fixed:
    """An input that is differentiated, and whose shape is always declared, as a weight's is."""

    array: np.ndarray


@dataclass
class Stored:
    """An initializer that is not differentiated. Lists and ints are int64 initializers anyway."""

    array: np.ndarray


class Sample:
    """One node. Arrays are inputs of the graph, and each float one is differentiated.

    `order` is the highest order checked. `reference` takes the forward pass from onnx.reference,
    for what the runtime cannot run. Other keywords are attributes.
    """

    def __init__(
        self, op_type, *inputs, outputs=1, opset=21, domain="", order=2, reference=False, **attrs
    ):
        self.name, self.order, self.reference = op_type, order, reference
        names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
        results = [f"out{i}" for i in range(outputs)]
        node = helper.make_node(op_type, names, results, domain=domain, **attrs)
        graph = helper.make_graph(
            [node], op_type, [], [onnx.ValueInfoProto(name=y) for y in results]
        )
        opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, 1)] * bool(domain)]
        self._model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        self._inputs = {name: x for name, x in zip(names, inputs, strict=True) if name}

    @classmethod
    def text(cls, name, source, *, order=2, reference=False, **inputs):
        """A whole model in ONNX's text syntax. Its inputs are declared anew from `inputs`."""
        sample = cls(name, order=order, reference=reference)
        if not source.lstrip().startswith("<"):
            source = f'<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> {source}'
        sample._model, sample._inputs = onnx.parser.parse_model(source), inputs
        del sample._model.graph.input[:]
        return sample

    def feed(self, dtype=np.float32):
        arrays = {name: x.array if isinstance(x, Fixed) else x for name, x in self._inputs.items()}
        return {name: _typed(x, dtype) for name, x in arrays.items() if isinstance(x, np.ndarray)}

    def model(self, dynamic=False, dtype=np.float32):
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        feed = self.feed(dtype)
        for name, given in self._inputs.items():
            if name not in feed:
                array = _typed(
                    np.asarray(given.array if isinstance(given, Stored) else given), dtype
                )
                model.graph.initializer.append(numpy_helper.from_array(array, name))
                continue
            x = feed[name]
            hidden = dynamic and is_data(given)
            kind = helper.np_dtype_to_tensor_dtype(x.dtype)
            shape = [None] * x.ndim if hidden else x.shape
            model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return model


def is_data(given):
    """Floats are data, and so are integers but for short vectors, which hold sizes or axes."""
    return isinstance(given, np.ndarray) and (given.dtype.kind == "f" or given.ndim != 1)


def _typed(array, dtype):
    return array.astype(dtype) if array.dtype == np.float32 else array
