"""A network that solves a differential equation, from no data but the equation.

A damped spring obeys u'' + 2 d u' + w² u = 0, with u(0) = 1 and u'(0) = 0. The loss holds the
network's first and second derivatives by time, so training differentiates three times.

Run it from the repository's root: python -m examples.physics_informed
"""

import numpy as np
import onnx

import ortgrad
from models.handmade import layer_weights

DAMPING, FREQUENCY, DURATION = 0.3, 2.0, 4.0

# u = 1 + tanh(t)² f(t) meets both initial conditions, whatever the network f is.
NETWORK = """
<ir_version: 10, opset_import: ["" : 21]>
spring (float[n, 1] t) => (float[n, 1] u) <float one = {1}> {
    a = Gemm<transB = 1>(t, "fc1.weight", "fc1.bias")
    b = Tanh(a)
    c = Gemm<transB = 1>(b, "fc2.weight", "fc2.bias")
    d = Tanh(c)
    f = Gemm<transB = 1>(d, "fc3.weight", "fc3.bias")
    ramp = Tanh(t)
    gate = Mul(ramp, ramp)
    change = Mul(gate, f)
    u = Add(one, change)
}"""


def network() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for layer, shape in {"fc1": (32, 1), "fc2": (32, 32), "fc3": (1, 32)}.items():
        model.graph.initializer.extend(layer_weights(rng, layer, *shape))
    return model


def residual(u, t):
    """Each parameter receives the model's tensor of the same name."""
    velocity = ortgrad.grad(u, t)
    acceleration = ortgrad.grad(velocity, t)
    error = acceleration + 2 * DAMPING * velocity + FREQUENCY**2 * u
    return (error * error).mean()


def exact(t: np.ndarray) -> np.ndarray:
    damped = np.sqrt(FREQUENCY**2 - DAMPING**2)
    return np.exp(-DAMPING * t) * (np.cos(damped * t) + DAMPING / damped * np.sin(damped * t))


def main(steps: int = 4000) -> float:
    times = np.linspace(0, DURATION, 64, dtype=np.float32)[:, None]
    optimizer = ortgrad.optim.AdamW(weight_decay=0)
    with ortgrad.Trainer(network(), residual, optimizer, threads=1) as trainer:  # a tiny network
        for rate in np.geomspace(1e-2, 3e-4, steps):
            trainer.learning_rate = float(rate)
            trainer.step({"t": times})
        between = (times[1:] + times[:-1]) / 2
        error = float(np.abs(trainer.predict({"t": between})["u"] - exact(between)).max())
    print(f"Between the training points, the largest error from the exact solution is {error:.4f}")
    return error


if __name__ == "__main__":
    main()
