"""Nodes whose faults only show when they are lowered, differentiated or simplified."""

import pytest

import ortgrad
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.simplify import simplifier
from ortgrad.graph.lookups import table_sizes
from ortgrad.graph.normalize import load
from tests.graphs import normal, parse


def model(body):
    source = f"g (float[3, 1, 2] x, int64[3, 1, 2] i) => (float[n] y) {{ {body} }}"
    return parse(source, w=normal(1, 2, 2), v=normal(2))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('y = RNN<hidden_size = 2, direction = "up">(x, w, w)', 'sense of the "RNN" node'),
        ('y = GRU<hidden_size = 2, activations = ["Tanh"]>(x, w, w)', "1 of its 2 activations"),
        ("y = GroupNormalization<num_groups = 0>(x, v, v)", 'sense of the "GroupNormalization"'),
        ("y = Resize(x)", "neither scales nor sizes"),
        ('y = ScatterElements<reduction = "avg">(x, i, x)', 'no reduction "avg"'),
        ("a = my.Warp(v)  y = Add(x, a)", 'sense of the "Add" node'),  # y is no vector
    ],
)
def test_the_error_names_the_node(body, message):
    with pytest.raises(ortgrad.OrtgradError, match=message):
        ortgrad.gradient_graph(model(body), wrt="x")


def test_so_does_that_of_the_simplifier():
    graph = load(model("a = Transpose<perm = [1, 0, 2]>(x)  y = Transpose<perm = [3, 1, 0]>(a)"))
    with pytest.raises(ortgrad.OrtgradError, match='sense of the "Transpose" node'):
        graph.rewritten(simplifier(CompileOptions()))


def test_so_does_that_of_the_search_for_tables():
    with pytest.raises(ortgrad.OrtgradError, match='sense of the "Gather" node'):
        table_sizes(load(model("y = Gather<axis = 3>(w, i)")).nodes)
