"""Small models, and their arithmetic in NumPy."""

import numpy as np
import onnx
import onnxruntime

import ortgrad
from models import mlp
from ortgrad.tensor_files import open_tensors
from tests.graphs import normal, parse

DATA = mlp.data(40)


def trainer(model=None, loss="cross_entropy", optimizer="adamw", **options):
    model = mlp.build() if model is None else model
    return ortgrad.Trainer(model, loss, optimizer, **{"threads": 1, "device": "cpu", **options})


def rows(data, start, stop):
    return {name: array[start:stop] for name, array in data.items()}


def plain_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def stored(model):
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    return {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}


def assert_same(a, b, tolerance=0):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_allclose(
            a[name], b[name], rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=name
        )


def checkpoint_bytes(made, folder):
    made.save_checkpoint(folder / "state")
    with open_tensors(folder / "state") as file:
        return file.metadata()["trainer"], {n: file.get_tensor(n).tobytes() for n in file.keys()}  # noqa: SIM118


def fixed_batch(size):
    model = mlp.build()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = size
    return model


def mlp_by_hand(weights, batch):
    """The logits, the cross entropy and its gradients."""
    w1, b1, w2, b2 = (weights[f"fc{i}.{kind}"] for i in (1, 2) for kind in ("weight", "bias"))
    x, hot = batch["x"].astype(float), np.eye(10)[batch["target"]]
    hidden = np.maximum(x @ w1.T + b1, 0)
    logits = hidden @ w2.T + b2
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    d_logits = (p - hot) / len(x)
    d_hidden = d_logits @ w2 * (hidden > 0)
    gradients = {
        "fc1.weight": d_hidden.T @ x,
        "fc1.bias": d_hidden.sum(0),
        "fc2.weight": d_logits.T @ hidden,
        "fc2.bias": d_logits.sum(0),
    }
    return logits, -np.log((p * hot).sum(1)).mean(), gradients


def embedding(size=12):
    return parse(
        """g (int64[N, 3] ids) => (float[N, 2] y) {
            e = Gather(table, ids)
            axes = Constant<value_ints=[1]>()
            pooled = ReduceSum<keepdims=0>(e, axes)
            y = MatMul(pooled, w)
        }""",
        table=normal(size, 4, seed=1).astype(np.float32),
        w=normal(4, 2, seed=2).astype(np.float32),
    )


def token_batch(seed):
    rng = np.random.default_rng(seed)
    return {"ids": rng.integers(8, size=(3, 3)), "target": rng.normal(size=(3, 2)).astype("f")}


def stateful():
    """With running statistics and dropout, so that a run has every kind of state."""
    return parse(
        """g (float[N, 64] x) => (float[N, 10] logits) {
            h = MatMul(x, w1)
            n, m, v = BatchNormalization<training_mode=1>(h, scale, bias, mean, variance)
            ratio = Constant<value_float=0.3>()
            on = Constant<value=bool {1}>()
            d = Dropout(n, ratio, on)
            logits = MatMul(d, w2)
        }""",
        **{
            name: array.astype(np.float32)
            for name, array in {
                "w1": np.sin(np.arange(192)).reshape(64, 3) / 4,
                "w2": np.cos(np.arange(30)).reshape(3, 10),
                "scale": np.full(3, 1.5),
                "bias": np.full(3, 0.25),
                "mean": np.zeros(3),
                "variance": np.ones(3),
            }.items()
        },
    )
