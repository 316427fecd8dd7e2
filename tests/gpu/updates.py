"""Comparing what training did to each parameter, which its value alone would hide."""

import numpy as np

from tests.regression.compare import FLOOR


def snapshot(trainer):
    return {name: np.array(weight) for name, weight in trainer.parameters.items()}


def assert_same_updates(before, found, expected, tolerance=1e-2):
    """Each tensor moved as expected, judged by how far that tensor moved."""
    moved = {name: np.linalg.norm(expected[name] - before[name]) for name in before}
    floor = FLOOR * np.linalg.norm(list(moved.values()))
    assert floor > 0
    for name in before:
        error = np.linalg.norm(found[name] - expected[name])
        rounding = np.linalg.norm(np.spacing(expected[name]))  # of the weights as they are stored
        assert error <= max(tolerance * moved[name], rounding, floor), (
            f"{name} is off by {error:.3g}, and should have moved by {moved[name]:.3g}"
        )
