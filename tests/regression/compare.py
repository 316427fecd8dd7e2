"""Running a gradient graph as any user of the runtime would, and judging what it gives."""

import numpy as np
import onnxruntime

TOLERANCE = 1e-3
# Some gradients are truly zero, such as that of attention's key bias, and hold only rounding
# noise. They are judged against this fraction of the norm of all the gradients together.
FLOOR = 1e-6


def plain_session(model, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def random_seed(shape):
    return np.random.default_rng(7).standard_normal(shape, dtype=np.float32)


def run_gradient_graph(built, session, inputs, seed):
    """The model's one output, and its gradients by name."""
    ((output, seed_name),) = built.seeds.items()
    value, *gradients = session.run([output, *built.grads.values()], {**inputs, seed_name: seed})
    return value, dict(zip(built.grads, gradients, strict=True))


def wrong_gradients(actual, expected, tolerance=TOLERANCE):
    """A line for each tensor that is off, judged by its own norm."""
    assert {n: g.shape for n, g in actual.items()} == {n: g.shape for n, g in expected.items()}
    norms = {name: np.linalg.norm(gradient) for name, gradient in expected.items()}
    floor = FLOOR * np.linalg.norm(list(norms.values()))
    assert floor > 0
    errors = {name: np.linalg.norm(actual[name] - expected[name]) for name in expected}
    return [
        f"{name} is off by {error:.3g}, with a norm of {norms[name]:.3g}"
        for name, error in errors.items()
        if not error <= max(tolerance * norms[name], floor)
    ]


def assert_same_gradients(actual, expected, tolerance=TOLERANCE):
    wrong = wrong_gradients(actual, expected, tolerance)
    assert not wrong, "\n".join(wrong)


def assert_matches_pytorch(built, session, twin, inputs):
    expected = twin.run(inputs)
    seed = random_seed(expected.shape)
    output, gradients = run_gradient_graph(built, session, inputs, seed)
    np.testing.assert_allclose(output, expected.detach().numpy(), rtol=1e-3, atol=1e-4)
    assert_same_gradients(twin.collect(gradients), twin.gradients(expected, seed))


def assert_finds_exactly_the_parameters(built, twin):
    assert not built.grads.keys() - twin.weights.keys(), "these are not parameters in PyTorch"
    found = twin.collect({name: np.ones(twin.weights[name].shape) for name in built.grads})
    assert not [name for name, count in found.items() if not count.all()], "these were not found"
