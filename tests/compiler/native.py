"""Running one graph with native kernels and without. The portable result is the oracle."""

from dataclasses import replace

import numpy as np

from gradient_builders import traits
from gradient_builders.core import DataType, Spec, Tensor, dims, nested, placeholder
from ortgrad.compiler.pipeline import compile
from ortgrad.graph.graph import Graph
from ortgrad.runtime import session_options
from ortgrad.sessions import compile_options, open_session


def traced(function, *arrays, shapes=None):
    """A graph of `function`, and its feeds. In `shapes`, a string names an open size."""
    inputs = {}
    for i, (array, shape) in enumerate(
        zip(arrays, shapes or [a.shape for a in arrays], strict=True)
    ):
        shape = tuple(dims.named(n) if isinstance(n, str) else n for n in shape)
        inputs[f"x{i}"] = placeholder(Spec(DataType.from_numpy(array.dtype), shape), f"x{i}")
    results = function(*inputs.values())
    results = [results] if isinstance(results, Tensor) else results
    graph = Graph(inputs, {f"y{i}": y for i, y in enumerate(results)})
    return graph, dict(zip(inputs, arrays, strict=True))


def loaded(graph, kernels="native", threads=2):
    """A function from feeds to a list of outputs, and the compiled graph's nodes."""
    options = session_options("cpu", threads=threads, kernels=kernels)
    compiled = compile(graph, replace(compile_options(options), keep_inputs=None))
    session = open_session(compiled, options, optimize=False)
    return lambda feeds: list(session.run(feeds).values()), list(nested(compiled.graph.nodes))


def count_kernels(nodes):
    return sum(node.domain == traits.KERNELS for node in nodes)


def assert_equals_portable(graph, *all_feeds, tolerance=1e-5):
    """NaN and infinity must lie in the same places. Returns the native graph's nodes."""
    (native, nodes), (portable, _) = loaded(graph), loaded(graph, "portable")
    assert count_kernels(nodes)
    for feeds in all_feeds:
        for found, expected in zip(native(feeds), portable(feeds), strict=True):
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(found, expected, 0, tolerance * scale, strict=True)
    return nodes
