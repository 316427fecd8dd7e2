"""Tying what an exporter stored twice, and separating what it merged."""

import io
import warnings

import numpy as np
import pytest

import ortgrad
from ortgrad.losses.attach import attach
from ortgrad.model.edits import Edits, exported, load_edited
from ortgrad.model.notes import exporter_notes
from ortgrad.model.parameters import find_parameters
from tests.evaluation import with_gradients
from tests.graphs import normal, parse
from tests.oracle import session


@pytest.mark.parametrize("transposed", [True, False])
def test_a_tied_matrix_gets_both_gradients_and_is_written_twice(transposed):
    w, ids = normal(5, 3), np.array([4, 0])
    last = "MatMul" if transposed else "Gemm<transB = 1>"
    text = f"m (int64[n] ids) => (float[n,5] y) {{ h = Gather(table, ids) y = {last}(h, copy) }}"
    graph = load_edited(parse(text, table=w, copy=w.T if transposed else w), Edits(tie=True))
    assert find_parameters(graph) == ["table"] and not exporter_notes(graph)

    step = with_gradients(graph, attach(graph, lambda y: y.sum()), ["table"])
    expected = np.tile(w[ids].sum(0), (5, 1))
    expected[ids] += w.sum(0)
    np.testing.assert_allclose(session(step)({"ids": ids})["d_table"], expected, rtol=1e-5)
    copy = exported(graph, {"table": 2 * w}).graph.initializers["copy"].const_value.numpy()
    np.testing.assert_array_equal(copy.T if transposed else copy, 2 * w)


def test_untie_gives_each_reader_a_copy():
    text = "m (float[n,3] x) => (float[n,3] y) { [a] h = Add(x, bias) [b] y = Add(h, bias) }"
    source = parse(text, bias=np.zeros(3, np.float32))
    assert find_parameters(load_edited(source)) == ["bias"]
    for untie in (True, "bi*"):
        assert find_parameters(load_edited(source, Edits(untie=untie))) == ["bias", "b.bias"]


@pytest.mark.slow
def test_a_fresh_network_whose_weights_were_merged_trains_as_in_pytorch():
    import torch
    from torch import nn

    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3)).eval()
    x, target, file = normal(6, 4), normal(6, 3), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.tensor(x),), file, dynamo=False, input_names=["x"])

    optimizer = torch.optim.SGD(module.train().parameters(), lr=0.1)
    sgd = ortgrad.optim.SGD(lr=0.1)
    with ortgrad.Trainer(file.getvalue(), "mse", sgd, batch_norm="update") as trainer:
        assert trainer.parameters.keys() == dict(module.named_parameters()).keys()
        for _ in range(3):
            optimizer.zero_grad()
            (
                loss := nn.functional.mse_loss(module(torch.tensor(x)), torch.tensor(target))
            ).backward()
            optimizer.step()
            assert trainer.step({"x": x, "target": target}) == pytest.approx(loss.item(), rel=1e-4)
