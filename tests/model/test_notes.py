import pytest

from ortgrad import Trainer
from ortgrad.graph.normalize import load
from ortgrad.model.notes import exporter_notes
from tests.graphs import normal, parse


@pytest.mark.parametrize(
    ("node", "shapes", "noted"),
    [("Conv", None, True), ("Conv", {"x": ["n", 3, 8, 8]}, False), ("Mul", None, False)],
)
def test_convolutions_over_images_of_open_size_are_noted(node, shapes, noted):
    source = f"g (float[n, 3, h, w] x) => (float[n, c, h, w] y) {{ y = {node}(x, k) }}"
    graph = load(parse(source, k=normal(1, 3, 1, 1)), input_shapes=shapes)
    assert ["--input-shape" in note for note in exporter_notes(graph)] == [True] * noted


@pytest.mark.parametrize(("stop", "warned"), [((), True), ("d", False)])
def test_a_trainer_warns_of_a_recorded_detach_until_it_is_given_stop(stop, warned, caplog):
    source = "g (float[n, 2] x) => (float[n, 2] y) <float[n, 2] d>"
    model = parse(f"{source} {{ h = MatMul(x, w) d = Identity(h) y = Mul(h, d) }}", w=normal(2, 2))
    call = "call_function[target=torch.ops.aten.detach.default](args = (%h,), kwargs = {})"
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.fx_node", value=call)
    Trainer(model, "mse", stop=stop).close()
    assert ('detached "d"' in caplog.text) == warned
