"""Forces from a model that gives only energy, and a simulation that runs on them.

The force is minus the gradient of the energy by the positions. The gradient graph is a plain ONNX
file, so the simulation needs nothing but ONNX Runtime.

Run it from the repository's root: python -m examples.forces
"""

from collections.abc import Callable

import numpy as np
import onnx
import onnxruntime

import ortgrad

# Morse's potential, (1 - exp(1 - r))², between each listed pair of atoms.
ENERGY = """
<ir_version: 10, opset_import: ["" : 21]>
morse (double[atoms, 3] positions, int64[pairs] first, int64[pairs] second) => (double energy)
<double one = {1}, int64[1] last_axis = {-1}> {
    a = Gather(positions, first)
    b = Gather(positions, second)
    apart = Sub(a, b)
    distance = ReduceL2<keepdims = 0>(apart, last_axis)
    squeeze = Sub(one, distance)
    decay = Exp(squeeze)
    strain = Sub(one, decay)
    energy = ReduceSumSquare<keepdims = 0>(strain)
}"""


def force_field() -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    """A function from the positions of any number of atoms to their energy and forces."""
    model = onnx.parser.parse_model(ENERGY)
    built = ortgrad.gradient_graph(model, of="energy", wrt="positions", seed_with_ones=True)
    session = onnxruntime.InferenceSession(built.model.SerializeToString())

    def field(positions: np.ndarray) -> tuple[float, np.ndarray]:
        first, second = np.triu_indices(len(positions), 1)
        feed = {"positions": positions, "first": first, "second": second}
        energy, gradient = session.run(["energy", built.grads["positions"]], feed)
        return float(energy), -gradient

    return field


def main(steps: int = 2000, dt: float = 0.005) -> float:
    """Run velocity Verlet. The total energy stays constant only if the forces are its gradient."""
    field = force_field()
    positions = np.random.default_rng(0).standard_normal((8, 3))
    velocities = np.zeros_like(positions)
    start, forces = field(positions)
    drift = 0.0
    for _ in range(steps):
        velocities += dt / 2 * forces
        positions += dt * velocities
        potential, forces = field(positions)
        velocities += dt / 2 * forces
        drift = max(drift, abs(potential + (velocities**2).sum() / 2 - start) / start)
    print(f"Over {steps} steps, the total energy stayed within {drift:.1e} of its start")
    return drift


if __name__ == "__main__":
    main()
