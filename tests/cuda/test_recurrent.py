import pytest

import ortgrad
from tests.cuda.observe import placement
from tests.gradient_builders.samples.recurrent import recurrent


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("lengths", [None, [3, 1]])
def test_recurrent_layers_stay_on_the_device(name, lengths):
    sample = recurrent(name, direction="bidirectional", initial=True, lengths=lengths)
    model = sample.model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "time"
    wrt = [name for name, x in sample.feed().items() if x.dtype.kind == "f"]
    placed = placement(ortgrad.gradient_graph(model, wrt=wrt, target="cuda").model)
    assert not placed.copies, placed
