"""An embedding's padding row. tests/regression has the same from PyTorch's own exports."""

import json

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad.cli import main
from tests.graphs import gradients, normal, parse

TABLE, IDS, DY = normal(5, 3), np.array([[1, 2, -3], [2, 4, 1]]), normal(2, 3, 3)
PADDED = {"table": 2}


def lookup(more="y = Identity(e)", recorded=None, **weights):
    source = f"g (int64[n, t] ids) => (float[n, t, ?] y) {{ e = Gather(table, ids) {more} }}"
    model = parse(source, table=TABLE, **weights)
    if recorded is not None:
        call = f"call_function[target=torch.ops.aten.embedding.default](args = (%w, %x, {recorded})"
        value = f"%embedding : [num_users=1] = {call}, kwargs = {{}})"
        model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.fx_node", value=value)
    return model


def scattered(dy, without=None):
    total = np.zeros_like(TABLE)
    np.add.at(total, IDS, dy)
    if without is not None:
        total[without] = 0
    return total


@pytest.mark.parametrize(
    ("recorded", "given", "row"),
    [
        (2, None, 2),
        ("2, False, True", None, 2),
        ("-1, False, True", None, None),
        (None, PADDED, 2),
        (None, {"tab*": -1}, 4),
        (2, {"table": 1}, 1),
        (2, {"table": None}, None),
    ],
)
def test_the_recorded_or_given_row_gets_no_gradient(recorded, given, row):
    built = ortgrad.gradient_graph(lookup(recorded=recorded), wrt=["table", "e"], padding_idx=given)
    found = gradients(built, {"ids": IDS}, y=DY)
    np.testing.assert_allclose(found["table"], scattered(DY, row), rtol=1e-6)
    np.testing.assert_array_equal(found["e"], DY)


def test_what_is_not_finite_at_the_padding_stays_out_of_the_table():
    dy = np.where((IDS % 5 == 2)[..., None], np.float32("nan"), DY)
    _, backward = ortgrad.Function(lookup(), padding_idx=PADDED).vjp({"ids": IDS})
    np.testing.assert_allclose(backward({"y": dy})["table"], scattered(DY, 2), rtol=1e-6)


@pytest.mark.parametrize("at_once", [False, True])
def test_the_row_stays_out_of_second_derivatives(at_once):
    model = lookup("s = Mul(e, e) y = Mul(s, e)")
    options = {"wrt": "table", "seed_with_ones": True}
    built = ortgrad.gradient_graph(model, order=1 + at_once, padding_idx=PADDED, **options)
    if not at_once:
        built = ortgrad.gradient_graph(built.model, "table_grad", **options)
    expected = scattered(6 * TABLE[IDS], 2)
    np.testing.assert_allclose(gradients(built, {"ids": IDS})["table"], expected, rtol=1e-5)


def test_a_tied_output_layer_still_trains_the_row():
    model, target = lookup("y = MatMul(e, copy)", copy=TABLE.T), normal(2, 3, 5)
    with ortgrad.Trainer(model, "mse", tie=True, padding_idx=PADDED) as trainer:
        found = trainer.gradients((IDS % 5, target))["table"]
    dy = 2 * (TABLE[IDS] @ TABLE.T - target) / target.size
    expected = scattered(dy @ TABLE, 2) + np.einsum("ntv,ntd->vd", dy, TABLE[IDS])
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_sparse_update_leaves_the_row():
    with ortgrad.Trainer(lookup(recorded=2), "mse", ortgrad.optim.SparseAdam(lr=0.1)) as trainer:
        trainer.step((IDS % 5, DY))
        change = trainer.parameters["table"] - TABLE
    np.testing.assert_allclose(change, -0.1 * np.sign(scattered(TABLE[IDS] - DY, 2)), atol=1e-5)


def test_the_gradient_check_compares_the_true_derivative():
    assert ortgrad.check_gradients(lookup(recorded=2), {"ids": IDS})


@pytest.mark.slow
def test_the_command_line_shows_and_takes_the_row(tmp_path, capsys):
    onnx.save(lookup(recorded=1), path := tmp_path / "m.onnx")
    main(["inspect", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["padding_idx"] == {"table": 1}

    np.savez(data := tmp_path / "data.npz", ids=IDS % 5, target=DY)
    options = [
        "--data",
        str(data),
        "--loss",
        "mse",
        "--optimizer",
        "sgd",
        "--padding-idx",
        "table=2",
    ]
    main(["train", str(path), "-o", str(out := tmp_path / "out.onnx"), *options])
    trained = onnx.numpy_helper.to_array(onnx.load(out).graph.initializer[0])
    assert (trained != TABLE).any(1).tolist() == [False, True, False, False, True]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (0, "each table its row"),
        ({"table": 1.0}, "each table its row"),
        ({"tabel": 0}, 'Did you mean "table"'),
        ({"table": 5}, "has 5 rows"),
    ],
)
def test_a_row_that_fits_no_table_is_refused(given, message):
    with pytest.raises(ortgrad.OrtgradError, match=message):
        ortgrad.gradient_graph(lookup(), padding_idx=given)
