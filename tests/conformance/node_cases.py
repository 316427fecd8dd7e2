"""ONNX's own operator cases, judged by finite differences of their forward models.

For a report: python -m tests.conformance.node_cases [PART OF A NAME]

A case counts if it has a float input and a float output, the runtime runs it, its result is not
random, and it is smooth in at least one of the elements tried. A case that only onnx.reference can
run does not count, but is judged all the same and must not be wrong. The "_expanded" cases repeat
the others with each function's body spelled out, and are left out.
"""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import ortgrad
from tests.oracle import reference_forward, session

COUNTED = ("passed", "wrong", "changed", "refused", "broken")
FLOATS = (np.float16, np.float32, np.float64)
STEPS = (2.0**-7, 2.0**-3, 2.0**-11)  # the first that gives a clean slope is used
HALF_STEPS = (2.0**-3,)  # a smaller one may leave a float16 output unchanged
ELEMENTS = 24  # of each input
TOLERANCE = 2e-3  # relative to the slope, or to 1 if that is larger
MOST_NOISE = 0.05  # beyond this, rounding hides the slope


@dataclass(frozen=True)
class Verdict:
    kind: str
    detail: str = ""


def judge_all(part=""):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = [c for c in collect_testcases(None) if "_expanded" not in c.name and part in c.name]
        return {case.name.removeprefix("test_"): judge(case) for case in cases}


def judge(case):
    inputs, outputs = ([_plain(x) for x in values] for values in case.data_sets[0])
    feed = dict(zip((x.name for x in case.model.graph.input), inputs, strict=False))
    if not (any(map(_is_float, inputs)) and any(map(_is_float, outputs))):
        return Verdict("nothing to differentiate")
    try:
        forward = session(case.model, optimize=False)
        forward(_copied(feed))
    except Exception:
        try:
            forward = reference_forward(case.model)
            forward(_copied(feed))
        except Exception:
            return Verdict("beyond the runtime")
        if any(a.name == "seed" for node in case.model.graph.node for a in node.attribute):
            return Verdict("random")  # onnx.reference repeats its draws, but they are its own
        verdict = compare(case.model, forward, feed, elements=4)
        return verdict if verdict.kind in ("wrong", "changed") else Verdict("beyond the runtime")
    return compare(case.model, forward, feed)


def compare(model, forward, feed, elements=ELEMENTS, **options):
    rng = np.random.default_rng(0)
    outputs, *repeats = (
        {name: y for name, y in forward(_copied(feed)).items() if _is_float(y)} for _ in range(4)
    )
    if not all(np.array_equal(outputs[n], y, True) for again in repeats for n, y in again.items()):
        return Verdict("random")
    seeds = {
        name: np.where(np.isfinite(y), rng.standard_normal(y.shape), 0).astype(y.dtype)
        for name, y in outputs.items()
    }
    wrt = [name for name, x in feed.items() if _is_float(x)]
    try:
        built = ortgrad.gradient_graph(model, list(seeds), wrt, **options)
        onnx.checker.check_model(built.model)
        run = session(built.model)
        results = run(_copied(feed) | {built.seeds[name]: seeds[name] for name in seeds})
    except ortgrad.OrtgradError as error:
        return Verdict("refused", str(error))
    except Exception as error:
        return Verdict("broken", str(error))

    # An output that has changed fails the case. The gradients of the others are still judged.
    if changed := [name for name, y in outputs.items() if not _is_close(results[name], y)]:
        seeds |= {name: np.zeros_like(seeds[name]) for name in changed}
        results = run(_copied(feed) | {built.seeds[name]: seeds[name] for name in seeds})
    has_halves = any(_is_float(x) and x.dtype == np.float16 for x in (feed | outputs).values())
    judged, steps = 0, HALF_STEPS if has_halves else STEPS
    for name in wrt:
        x, gradient = feed[name], results[built.grads[name]]
        if (gradient.shape, gradient.dtype) != (x.shape, x.dtype):
            return Verdict("wrong", f"d/d{name} is {gradient.dtype}{gradient.shape}")
        # Random elements, and the largest of ours, which a sparse gradient would otherwise hide.
        tried = {*rng.permutation(x.size)[:elements], *np.argsort(-abs(gradient), None)[:2]}
        for index in sorted(tried):
            slopes = (_slope(forward, feed, outputs, seeds, name, index, step) for step in steps)
            if found := next(filter(None, slopes), None):
                judged += 1
                if not abs((ours := gradient.flat[index]) - found[0]) <= found[1]:
                    return Verdict("wrong", f"d/d{name}[{index}] is {ours}, not {found[0]}")
    if changed:
        return Verdict("changed", f"The forward pass gives another {' and '.join(changed)}.")
    return Verdict("passed" if judged else "nowhere smooth")


def _is_close(a, b):
    tolerance = 1e-2 if b.dtype == np.float16 else 1e-3
    return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance, equal_nan=True)


def _slope(forward, feed, outputs, seeds, name, index, step):
    """The slope along one element and its margin of error, or None at a kink.

    A kink is where the slopes from the left, from the right, and across one and two steps differ.
    Nor has an element a slope if it may feed only outputs that are infinite or NaN.
    """
    rises, noise = [], 0.0
    for steps in (-2, -1, 1, 2):
        moved = _copied(feed)
        start = float(moved[name].flat[index])
        moved[name].flat[index] = start + steps * step
        if not abs((float(moved[name].flat[index]) - start) / (steps * step) - 1) < 1e-3:
            return None  # the step is lost in the rounding of the input
        try:
            results = forward(moved)
        except Exception:
            return None  # the edge of the operator's domain
        rise = 0.0
        for output, seed in seeds.items():
            y, new = outputs[output], results[output]
            if new.shape != y.shape:
                return None
            changed = (new != y) & (seed != 0)
            weights, old = seed[changed].astype(float), y[changed].astype(float)
            rise += weights @ (new[changed] - old)
            noise = max(
                noise, 2 * float(np.finfo(y.dtype).eps) * np.linalg.norm(weights * old) / step
            )
        rises.append(rise / step)
    if not any(rises) and not all(np.isfinite(y).all() for y in outputs.values()):
        return None
    far_left, left, right, far_right = rises
    near, far = (right - left) / 2, (far_right - far_left) / 4
    slope = (4 * near - far) / 3
    size = max(abs(slope), 1)
    margin = TOLERANCE * size + noise
    sides = [(far_left - 4 * left) / 2, (4 * right - far_right) / 2, near, far]
    return (slope, 2 * margin) if np.ptp(sides) <= margin and noise <= MOST_NOISE * size else None


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _is_float(value):
    return isinstance(value, np.ndarray) and value.dtype in FLOATS


def _copied(feed):
    """Some kernels write to their inputs."""
    return {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in feed.items()}


if __name__ == "__main__":
    verdicts = judge_all(*sys.argv[1:2])
    for name, verdict in verdicts.items():
        if verdict.kind in (*COUNTED[1:], "nowhere smooth"):
            print(f"{name}: {verdict.kind}. {verdict.detail[:200]}")
    print(
        *(f"{n} {kind}" for kind, n in Counter(v.kind for v in verdicts.values()).items()), sep=", "
    )
