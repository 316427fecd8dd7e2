"""Random graphs of smooth operators in float64, with random broadcasts and dynamic sizes."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tests.oracle import assert_function_agrees, assert_gradients

SIZES = st.integers(1, 3)
MOST_ELEMENTS = 100


class RandomGraph:
    """An operator's method adds a node that reads the tensor `x`, and returns its output's name."""

    def __init__(self, draw):
        self.draw, self.rng = draw, np.random.default_rng(0)
        self.nodes, self.inputs, self.stored, self.feed, self.shapes = [], [], [], {}, {}

    def input(self, shape):
        """Each size is declared as a number, by a name that equal sizes share, or not at all."""
        name = f"x{len(self.feed)}"
        declared = [self.draw(st.sampled_from([None, f"n{size}", size])) for size in shape]
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.DOUBLE, declared))
        self.feed[name], self.shapes[name] = (
            np.asarray(self.rng.uniform(-1, 1, shape)),
            tuple(shape),
        )
        return name

    def add(self, op_type, inputs, shape, **attrs):
        names = [x if isinstance(x, str) else self.integers(x) for x in inputs]
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], **attrs))
        self.shapes[name] = tuple(shape)
        return name

    def integers(self, values):
        name = f"c{len(self.stored)}"
        self.stored.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def blank(self, x):
        """NumPy works out the shapes."""
        return np.empty(self.shapes[x])

    def axis(self, x):
        return self.draw(st.integers(-len(self.shapes[x]), len(self.shapes[x]) - 1))

    def broadcastable(self, shape):
        sizes = [self.draw(SIZES if n == 1 else st.sampled_from([n, 1])) for n in (1, *shape)]
        return sizes[self.draw(st.integers(0, len(sizes))) :]

    def unary(self, x):
        return self.add(self.draw(st.sampled_from(["Tanh", "Sigmoid", "Sin"])), [x], self.shapes[x])

    def binary(self, x):
        """The other operand is a new input, or an earlier tensor, which is then read twice."""
        earlier = [name for name, shape in self.shapes.items() if _fit(shape, self.shapes[x])]
        other = self.draw(st.sampled_from([None, *earlier]))
        other = other or self.input(self.broadcastable(self.shapes[x]))
        shape = np.broadcast_shapes(self.shapes[x], self.shapes[other])
        op_type = self.draw(st.sampled_from(["Mul", "Add", "Sub"]))
        return self.add(op_type, self.draw(st.permutations([x, other])), shape)

    def unsqueeze(self, x):
        axis = self.draw(st.integers(0, len(self.shapes[x])))
        return self.add("Unsqueeze", [x, [axis]], np.expand_dims(self.blank(x), axis).shape)

    def expand(self, x):
        like = self.input(self.broadcastable(self.shapes[x]))
        self.nodes.append(helper.make_node("Shape", [like], [f"{like}_shape"]))
        shape = np.broadcast_shapes(self.shapes[x], self.shapes[like])
        return self.add("Expand", [x, f"{like}_shape"], shape)

    def matmul(self, x):
        *batch, inner = self.shapes[x]
        matrix = [*self.broadcastable(batch[:-1]), inner, self.draw(SIZES)]
        other = self.input(self.draw(st.sampled_from([matrix, [inner]])))
        shape = np.shape(np.zeros(self.shapes[x]) @ self.feed[other])
        return self.add("MatMul", [x, other], shape)

    def reduce(self, x):
        axis, keep = self.axis(x), self.draw(st.booleans())
        name = self.draw(st.sampled_from(["Sum", "Mean", "LogSumExp", "Prod", "SumSquare"]))
        shape = np.zeros(self.shapes[x]).sum(axis, keepdims=keep).shape
        return self.add(f"Reduce{name}", [x, [axis]], shape, keepdims=int(keep))

    def softmax(self, x):
        return self.add("Softmax", [x], self.shapes[x], axis=self.axis(x))

    def transpose(self, x):
        order = self.draw(st.permutations(range(len(self.shapes[x]))))
        return self.add("Transpose", [x], self.blank(x).transpose(order).shape, perm=order)

    def reshape(self, x):
        return self.add("Reshape", [x, [0, -1]], self.blank(x).reshape(self.shapes[x][0], -1).shape)

    def concat(self, x):
        axis, shape = self.axis(x), list(self.shapes[x])
        shape[axis] = self.draw(SIZES)
        parts = self.draw(st.permutations([x, self.input(shape)]))
        shape[axis] += self.shapes[x][axis]
        return self.add("Concat", parts, shape, axis=axis)

    def slice(self, x):
        axis, step = self.axis(x), self.draw(st.sampled_from([1, 2, -1]))
        shape = list(self.shapes[x])
        start = self.draw(st.integers(-shape[axis], shape[axis] - 1))
        shape[axis] = len(range(shape[axis])[start::step])
        return self.add("Slice", [x, [start], [99 * step], [axis], [step]], shape)

    def gather(self, x):
        axis = self.axis(x)
        index = st.integers(-self.shapes[x][axis], self.shapes[x][axis] - 1)
        indices = self.draw(index | st.lists(index, min_size=1, max_size=3))
        return self.add(
            "Gather", [x, indices], np.shape(self.blank(x).take(indices, axis)), axis=axis
        )

    def pad(self, x):
        axis, shape = self.axis(x), list(self.shapes[x])
        pads = [self.draw(st.integers(0, 2)) for _ in range(2)]
        shape[axis] += sum(pads)
        mode = self.draw(st.sampled_from(["constant", "edge"]))
        return self.add("Pad", [x, pads, "", [axis]], shape, mode=mode)


def _fit(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


ANY_RANK = "binary unary expand unsqueeze binary".split()
WITH_AXES = "matmul reduce softmax transpose reshape concat slice gather pad".split()


@st.composite
def graphs(draw):
    graph = RandomGraph(draw)
    x = graph.input(draw(st.lists(SIZES, max_size=3)))
    for _ in range(draw(st.integers(3, 8))):
        x = getattr(graph, draw(st.sampled_from(ANY_RANK + WITH_AXES * bool(graph.shapes[x]))))(x)
        if graph.blank(x).size > MOST_ELEMENTS:
            break
    output = helper.make_tensor_value_info(x, TensorProto.DOUBLE, [None] * len(graph.shapes[x]))
    proto = helper.make_graph(graph.nodes, "random", graph.inputs, [output], graph.stored)
    opsets = [helper.make_opsetid("", 21)]
    return helper.make_model(proto, opset_imports=opsets, ir_version=10), graph.feed


REPEATABLE = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.slow
@settings(REPEATABLE, max_examples=100)
@given(graphs())
def test_random_graph(device, graph):
    assert_gradients(*graph, order=2, device=device)


@pytest.mark.slow
@settings(REPEATABLE, max_examples=100)
@given(graphs())
def test_native_and_portable_kernels_give_the_same(graph):
    """Kernels are for float32."""
    model, feed = graph
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    assert_function_agrees(model, {name: x.astype(np.float32) for name, x in feed.items()})
