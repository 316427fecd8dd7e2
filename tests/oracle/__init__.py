"""Finite differences of a model in a plain ONNX Runtime session, with no code of ortgrad's."""

import os
from contextlib import contextmanager

import numpy as np
import onnx
import onnx.reference
import onnxruntime as ort
import pytest

import ortgrad

# The step of the five-point stencil, and the error allowed relative to the largest element.
STEP = {np.float32: 2.0**-7, np.float64: 2.0**-10}
TOLERANCE = {np.float32: 5e-4, np.float64: 1e-6}
HALF_TOLERANCE = 2e-2

ON_OLDEST_RUNTIME = "ORTGRAD_TRAINING_WHEEL" in os.environ  # see scripts/test-training
ON_STAND_INS = "CUDA_STAND_INS" in os.environ  # see scripts/test-cuda


def session(model, optimize=True, device="cpu"):
    """A function from a dict of inputs to a dict of outputs."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings = {"use_tf32": 0, "device_id": int(device.partition(":")[2] or 0)}
    provider = "CPUExecutionProvider" if device == "cpu" else ("CUDAExecutionProvider", settings)
    with skipping_what_is_too_new(model):
        loaded = ort.InferenceSession(model.SerializeToString(), options, providers=[provider])
    assert device == "cpu" or "CUDAExecutionProvider" in loaded.get_providers()
    names = [output.name for output in loaded.get_outputs()]

    def run(feed):
        with skipping_what_is_too_new(model):
            return dict(zip(names, loaded.run(None, feed), strict=True))

    if device != "cpu" and ON_STAND_INS:
        from tests.gpu.rehearsal import rehearsed

        return rehearsed(run, session(model, optimize))
    return run


@contextmanager
def skipping_what_is_too_new(model):
    """The one reason to leave out a test on the oldest runtime: it refuses the forward model.

    A graph that ortgrad wrote is excused only for an opset above 21, which is the forward model's.
    """
    try:
        yield
    except Exception as error:
        is_newer = any(opset.version > 21 for opset in model.opset_import)
        if ON_OLDEST_RUNTIME and (model.producer_name != "ortgrad" or is_newer):
            pytest.skip(f"onnxruntime {ort.__version__} refuses the forward model: {error}")
        raise


def reference_forward(model):
    evaluator = onnx.reference.ReferenceEvaluator(model)
    names = evaluator.output_names
    return lambda feed: dict(zip(names, map(np.asarray, evaluator.run(None, feed)), strict=True))


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def random_seeds(outputs, rng):
    return {
        n: rng.standard_normal(y.shape).astype(y.dtype) for n, y in outputs.items() if is_float(y)
    }


def finite_differences(forward, feed, seeds, name):
    """The gradient of sum(seed * output) with respect to the input `name`, element by element."""
    x = feed[name].copy()
    step = STEP[x.dtype.type]

    def at(index, steps):
        x[index] = feed[name][index] + steps * step
        outputs = forward({**feed, name: x})
        x[index] = feed[name][index]
        return sum(
            np.vdot(seed.astype(float), outputs[n].astype(float)) for n, seed in seeds.items()
        )

    gradient = np.empty(x.shape)
    for i in np.ndindex(x.shape):
        gradient[i] = (8 * (at(i, 1) - at(i, -1)) - (at(i, 2) - at(i, -2))) / (12 * step)
    return gradient


def rounding_noise(outputs, seeds, x):
    """What rounding the outputs does to a finite difference, however small the gradient is."""
    errors = [np.linalg.norm(seed * np.spacing(outputs[name])) for name, seed in seeds.items()]
    return 2 * np.linalg.norm(np.nan_to_num(errors)) / STEP[x.dtype.type]


def assert_close(actual, expected, tolerance, what="", noise=0.0):
    """`tolerance` is relative to the largest element. `noise` is the reference's own error."""
    assert actual.shape == expected.shape, what
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    allowed = max(tolerance * scale, min(noise, tolerance))
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=allowed, equal_nan=False, err_msg=what
    )


def assert_valid(model, feed):
    """The seed of an output whose rank an If decides declares none, but the checker wants one."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    has_if = any(node.op_type == "If" for node in copy.graph.node)
    if has_if and any(not x.type.tensor_type.HasField("shape") for x in copy.graph.input):
        arrays = feed | session(model, False)(feed)
        for x in (*copy.graph.input, *copy.graph.output):
            kind = x.type.tensor_type
            if x.type.HasField("tensor_type") and not kind.HasField("shape"):
                shape = [None] * arrays[x.name].ndim
                x.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind.elem_type, shape))
    onnx.checker.check_model(copy, full_check=True)


def assert_gradients(models, feed, wrt=None, *, order=1, forward=None, device="cpu", **options):
    """Check the gradients of models that compute the same, with and without the optimizers.

    Each further order differentiates the gradient graphs again, with respect to their seeds too.
    `forward` stands in for the first model where the runtime cannot run it.
    """
    models = [models] if isinstance(models, onnx.ModelProto) else models
    wrt = wrt or [name for name, x in feed.items() if is_float(x)]
    rng, target = np.random.default_rng(0), device.partition(":")[0]
    for _ in range(order):
        forward = forward or session(models[0], optimize=False)
        outputs = forward(feed)
        seeds = random_seeds(outputs, rng)
        expected = {name: finite_differences(forward, feed, seeds, name) for name in wrt}
        graphs = [
            ortgrad.gradient_graph(m, list(seeds), wrt, target=target, **options) for m in models
        ]
        feed = feed | {graphs[0].seeds[name]: seed for name, seed in seeds.items()}
        for built in graphs:
            assert_valid(built.model, feed)
            for optimize in (False, True):
                results = session(built.model, optimize, device)(feed)
                for name in seeds:
                    assert_close(results[name], outputs[name], TOLERANCE[np.float32], name)
                for name in wrt:
                    actual = results[built.grads[name]]
                    assert actual.dtype == feed[name].dtype
                    tolerance = TOLERANCE[actual.dtype.type]
                    noise = rounding_noise(outputs, seeds, actual)
                    assert_close(actual, expected[name], tolerance, f"d/d{name}", noise)
        models, forward = [built.model for built in graphs], None
        wrt = [*wrt, *graphs[0].seeds.values()]


def assert_function_agrees(model, feed, tolerance=1e-4):
    """`Function`, with either kind of kernels, against the gradient graph in a plain session."""
    wrt = [name for name, x in feed.items() if is_float(x)]
    built = ortgrad.gradient_graph(model, wrt=wrt)
    seeds = None
    for kernels in ("portable", "native"):
        function = ortgrad.Function(model, wrt, device="cpu", threads=1, kernels=kernels)
        outputs, backward = function.vjp(feed)
        if seeds is None:
            seeds = random_seeds({n: outputs[n] for n in built.seeds}, np.random.default_rng(0))
            given = feed | {built.seeds[name]: seed for name, seed in seeds.items()}
            expected = session(built.model, optimize=False)(given)
        found = {name: outputs[name] for name in seeds}
        found |= {built.grads[name]: gradient for name, gradient in backward(seeds).items()}
        for name, y in found.items():
            assert y.dtype == expected[name].dtype
            assert_close(y, expected[name], tolerance, f"{name}, {kernels}", noise=2e-6)
