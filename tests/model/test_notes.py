import pytest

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
