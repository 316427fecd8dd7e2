"""Recognising constants by their numbers."""

import numpy as np

from gradient_builders.core import Array

_HIDING = -1e4  # added to a score, this or less hides it from a softmax


def is_uniform(array: Array) -> bool:
    # The ends settle it for nearly all, and a large array then stays on the disk.
    return bool(array.size and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all())


def is_mask(array: Array) -> bool:
    """Both zeros and ones and nothing else, or zeros and numbers that stand for minus infinity."""
    kept, hidden = array == 0, array <= _HIDING
    if hidden.any():
        return bool((kept | hidden).all())
    return array.size > 3 and not is_uniform(array) and bool((kept | (array == 1)).all())


def is_whole(array: Array) -> bool:
    return bool((array % 1 == 0).all())


def is_round(array: Array) -> bool:
    """Whether one number has few digits, or its square or that of its inverse has."""
    value = float(array.item())
    candidates = [value, value**2, value**-2] if 1e-30 < abs(value) < 1e30 else [0.0]
    return any(abs(float(f"{x:.3g}") - x) <= 1e-6 * abs(x) for x in candidates)


def are_frequencies(array: Array) -> bool:
    """Positive and falling, perhaps several times over."""
    values = array.ravel().astype(np.float64)
    falls_or_restarts = (np.diff(values) < 0) | (values[1:] == values[0])
    return not is_uniform(values) and bool((values > 0).all() and falls_or_restarts.all())


def is_sinusoidal(array: Array) -> bool:
    """Whether each column is a wave: v[t-1] + v[t+1] = 2 cos(w) v[t]."""
    if array.ndim < 2:
        return False
    rows = array.reshape(-1, array.shape[-1])
    # The very first rows may be padding, and in a long table the last angles are rounded coarsely.
    return _are_waves(rows[-7:].astype(np.float64)) or _are_waves(rows[2:9].astype(np.float64))


def _are_waves(rows: Array) -> bool:
    # YaRN and LongRoPE scale their tables up.
    if len(rows) < 5 or not 0.9 < abs(rows).max() < 1.5 or (rows == rows[0]).all():
        return False
    middle, around = rows[1:-1], rows[:-2] + rows[2:]
    factor = (middle * around).sum(0) / np.maximum((middle * middle).sum(0), 1e-30)
    return bool(abs(around - factor * middle).max() < 4e-3)
