"""What `vmap` and forward mode cost, beside torch.func. These are figures of `autodiff`."""

import resource
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import ortgrad
from models.architecture import Architecture, Input
from models.zoo import token_ids, transformer
from scripts.benchmark.engines import THREADS
from scripts.benchmark.figures import Figure, fastest
from scripts.benchmark.measure import elsewhere

CNN = Architecture("small_cnn.network", (Input("x", ("batch", 1, 28, 28)),))
TRANSFORMER = transformer(
    "BertForSequenceClassification",
    token_ids(1000),
    vocab_size=1000,
    max_position_embeddings=32,
    hidden_size=64,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    attn_implementation="eager",  # vmap has no rule for the CPU's fused attention
)
TALL = Architecture("networks.mlp", (Input("x", ("batch", 3)),), {"widths": (3, 256, 256, 2048)})

LOOP = """<ir_version: 10, opset_import: ["": 21]>
m (float[1000] x, int64 trips) => (float[1000] y) {
    y = Loop(trips, , x) <body = b (int64 i, bool go, float[1000] h) => (bool on, float[1000] g) {
        on = Identity(go)  s = Add(h, x)  g = Sin(s)
    }>
}"""


def plain_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")  # engines take turns
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def per_example_seconds(network: Architecture, model: Path, rows: int) -> list[float]:
    import torch

    from models.twin import Twin

    torch.set_num_threads(THREADS)
    module, inputs = network.module(), network.inputs(rows, 32)
    twin, target = Twin(module, onnx.load(model)), np.arange(rows) % 2
    weights = {name: w.detach() for name, w in module.named_parameters()}
    (x,) = map(torch.from_numpy, inputs.values())

    def loss(weights: dict, x: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        logits = torch.func.functional_call(module, weights, (x[None],))
        return torch.nn.functional.cross_entropy(logits, label[None])

    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    theirs = partial(each, weights, x, torch.from_numpy(target))
    trainer = ortgrad.Trainer(model, device="cpu", threads=THREADS, padding_idx=twin.padding_idx)
    ours = partial(trainer.per_example_gradients, {**inputs, "target": target})

    found, expected = twin.collect({name: g[-1] for name, g in ours().items()}), theirs()
    for name, gradient in found.items():
        np.testing.assert_allclose(gradient, expected[name][-1], rtol=1e-3, atol=1e-4)
    return fastest(20, ours, theirs)


def per_example() -> Iterator[Figure]:
    for name, network, rows in (("a small CNN", CNN, 256), ("a small BERT", TRANSFORMER, 64)):
        ours, theirs = elsewhere(per_example_seconds, network, network.export(), rows)
        what = f"{rows} per-example gradients of {name} ({1e3 * ours:.1f} ms)"
        yield Figure(f"{what}, over torch.func ({1e3 * theirs:.1f} ms)", ours / theirs, most=1)


def tall_jacobian() -> Iterator[Figure]:
    model, row = onnx.load(TALL.export()), {"x": (1, 3)}
    jacobian = ortgrad.jacobian(model, wrt="x", input_shapes=row).model
    runs = (partial(plain_session(m).run, None, TALL.inputs(1)) for m in (jacobian, model))
    whole, forward = fastest(500, *runs)
    what = f"The Jacobian of 2,048 outputs by 3 inputs ({1e3 * whole:.2f} ms), in forward passes"
    yield Figure(what, whole / forward, most=10)


def loop_peaks() -> list[int]:
    built, x = ortgrad.jvp(onnx.parser.parse_model(LOOP), wrt="x"), np.ones(1000, np.float32)
    session, peaks = plain_session(built.model), []
    for trips in (200, 20_000):
        session.run(None, {"x": x, built.seeds["x"]: x, "trips": np.array(trips)})
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return peaks


def loop_memory() -> Iterator[Figure]:
    """Keeping the state of each trip would take 80 MB."""
    few, many = elsewhere(loop_peaks)
    yield Figure("Peak memory of a jvp through 20,000 trips, over 200", many / few, most=1.01)
