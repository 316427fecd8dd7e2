"""The fast forms that decide the time of a step, guarded by the structure of the graph."""

from collections import Counter

import pytest

import ortgrad
from tests.gradient_builders.sample import Fixed, Sample, floats

X, CHANNELS = floats(2, 3, 2, 3), Fixed(floats(3))


def count_nodes(nodes, target="cpu"):
    sample = Sample.text("form", f"g () => (y) {{ {nodes} }}", x=X, w=CHANNELS)
    model = sample.model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    built = ortgrad.gradient_graph(model, wrt="x", target=target)
    return Counter(node.op_type for node in built.model.graph.node)


@pytest.mark.parametrize(
    "reader",
    [
        "y = GlobalAveragePool (r)",
        "y = ReduceMean (r)",
        "y = LayerNormalization (r, w)",
        "y, m, v = BatchNormalization <training_mode = 1> (r, w, w, w, w)",
    ],
)
def test_relu_multiplies_by_its_mask_where_no_pole_follows(reader):
    assert count_nodes(f"r = Relu (x) {reader}")["Where"] == 0


def test_gelu_computes_erf_once():
    nodes = count_nodes("y = Gelu (x)")
    assert nodes["Erf"] + nodes["Gelu"] == 1


def test_layer_norm_shares_its_statistics_with_the_forward_pass_on_the_cpu_only():
    cpu, cuda = (count_nodes("y = LayerNormalization (x, w)", t) for t in ("cpu", "cuda"))
    assert (cpu["LayerNormalization"], cpu["Sqrt"]) == (0, 1)
    assert (cuda["LayerNormalization"], cuda["Sqrt"]) == (1, 1)
