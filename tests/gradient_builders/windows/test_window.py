"""Random windows and resizes, against what the runtime computes.

These operators are linear in each input, so <dy, f(v)> = <dx, v> for any v checks a whole gradient
in one run. The sizes that inference proves are checked too, since a rule believes them.
"""

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import ortgrad
from ortgrad.graph.normalize import load
from tests.gradient_builders.sample import Fixed, Sample, Stored, floats
from tests.oldest import forward_was_corrected_later
from tests.oracle import ON_OLDEST_RUNTIME, assert_close, session

TRIES = 60
REFUSED_BY_THE_RUNTIME = (errors.Fail, errors.InvalidArgument, errors.RuntimeException)
# The tries that `assert_adjoint` cannot judge.
LEFT_OUT = {
    "Conv": [23, 24, 41, 44, 46, 47, 49, 50],
    "AveragePool": [1, 5, 9, 14, 21, 22, 33, 36, 41, 44, 47, 49, 57],
    "MaxPool": [12, 13, 14, 19, 21, 25, 26, 38, 51, 57],
}
if ON_OLDEST_RUNTIME:
    LEFT_OUT |= {
        "AveragePool": [1, 5, 9, 14, 21, 22, 26, 34, 38, 44, 46, 48, 49, 53, 58],
        "MaxPool": [3, 9, 10, 13, 15, 16, 18, 20, 21, 24, 28, 31, 34, 40, 46, 51, 54, 55, 58],
    }


def random_window(op_type, rng):
    rank = int(rng.integers(1, 4))

    def each(low, high, count=rank):
        return rng.integers(low, high + 1, count).tolist()

    kernel = each(1, 3)
    attrs = {"strides": each(1, 3), "dilations": each(1, int(rng.integers(1, 3)))}
    if (auto_pad := rng.choice(["", "", "VALID", "SAME_UPPER", "SAME_LOWER"])) == "":
        attrs["pads"] = [int(rng.integers(k + (op_type[0] == "C"))) for k in kernel * 2]
    else:
        attrs["auto_pad"] = auto_pad
    if op_type[0] != "C":
        attrs |= {"kernel_shape": kernel, "ceil_mode": int(rng.integers(2))}
        if op_type == "AveragePool":
            attrs["count_include_pad"] = int(rng.integers(2))
        return Sample(op_type, floats(2, 2, *each(3, 7)), **attrs)
    group, sizes = int(rng.integers(1, 3)), each(3, 7)
    if op_type == "ConvTranspose":
        attrs["output_padding"] = [int(rng.integers(s)) for s in attrs["strides"]]
        if rng.random() < 0.3:
            wanted = zip(sizes, attrs["strides"], strict=True)
            attrs["output_shape"] = [n * s - int(rng.integers(3)) for n, s in wanted]
    w = floats(2, 2 // group, *kernel, salt=1)
    return Sample(op_type, floats(2, 2, *sizes), Fixed(w), group=group, **attrs)


def random_resize(_, rng):
    mode = rng.choice(["nearest", "linear", "cubic"])
    rank = 4 if mode == "cubic" else int(rng.integers(3, 6))
    coordinates = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
    attrs = {
        "mode": mode,
        "coordinate_transformation_mode": rng.choice(
            [*coordinates, "asymmetric", "tf_crop_and_resize"]
        ),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "antialias": int(mode != "nearest" and rng.random() < 0.3),
        "exclude_outside": int(mode == "cubic" and rng.random() < 0.5),
        "axes": list(range(2, rank)),
    }
    count = rank - 2
    roi = Stored(np.float32([*rng.uniform(-0.2, 0.4, count), *rng.uniform(0.6, 1.2, count)]))
    if rng.random() < 0.5:
        target = [Stored(rng.choice([0.5, 0.8, 1, 1.1, 1.5, 2, 3], count).astype(np.float32))]
    else:
        target = [None, rng.integers(1, 9, count).tolist()]
        attrs["keep_aspect_ratio_policy"] = rng.choice(["stretch", "not_larger", "not_smaller"])
    return Sample(
        "Resize", floats(2, 2, *rng.integers(2, 7, count).tolist()), roi, *target, **attrs
    )


def assert_adjoint(sample, dynamic, rng):
    """Returns whether the runtime and ortgrad both took the node."""
    model, feed = sample.model(dynamic), sample.feed()
    try:
        forward = session(model, optimize=False)
        y = forward(feed)["out0"]
        built = ortgrad.gradient_graph(model, wrt=list(feed))
    except REFUSED_BY_THE_RUNTIME:
        return False
    except ortgrad.OrtgradError as error:
        if "disagree on where" not in str(error):
            raise
        return False
    if not y.size or not (np.abs(y) < 1e30).all():  # a window that holds nothing
        return False
    node, proved = model.graph.node[0], load(model).outputs["out0"].shape
    agree = all(n == m for n, m in zip(proved, y.shape, strict=True) if isinstance(n, int))
    if not agree and forward_was_corrected_later(model, feed):
        return False
    assert agree, node
    dy = rng.standard_normal(y.shape, np.float32)
    results = session(built.model)(feed | {built.seeds["out0"]: dy})
    assert_close(results["out0"], y, 1e-5, str(node))
    for name, x in feed.items():
        v = x if sample.name == "MaxPool" else rng.standard_normal(x.shape, np.float32)
        terms = dy * forward(feed | {name: v})["out0"]
        assert results[built.grads[name]].shape == x.shape, node
        error = np.vdot(results[built.grads[name]], v) - terms.sum()
        assert abs(error) <= 1e-4 * (1 + np.linalg.norm(terms)), node
    return True


@pytest.mark.slow
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "AveragePool", "MaxPool", "Resize"])
def test_random_attributes(op_type):
    rng, make = np.random.default_rng(0), random_resize if op_type == "Resize" else random_window
    left_out = [i for i in range(TRIES) if not assert_adjoint(make(op_type, rng), i % 2, rng)]
    assert left_out == LEFT_OUT.get(op_type, [])


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (
            Sample("Conv", floats(1, 1, 8), floats(1, 1, 1), strides=[4], auto_pad="SAME_LOWER"),
            "pads",
        ),
        (
            Sample(
                "MaxPool", floats(1, 1, 8), kernel_shape=[2], dilations=[3], auto_pad="SAME_UPPER"
            ),
            "pads",
        ),
        (Sample("Col2Im", floats(1, 2, 3), [5], [2], dilations=[2]), "dilations"),
        (Sample("DFT", floats(1, 4, 2), 5, inverse=1, onesided=1), "3 bins, not 4"),
    ],
)
def test_refused_where_the_runtime_departs_from_the_specification(sample, message):
    with pytest.raises(ortgrad.OrtgradError, match=message):
        ortgrad.gradient_graph(sample.model(), wrt=["in0"])


@pytest.mark.parametrize(
    ("op_type", "attrs", "expected"),
    [
        ("MaxPool", {"kernel_shape": [2, 2]}, [[0, 2, 0], [0, 0, 0]]),
        ("GlobalMaxPool", {}, [[0, 1, 0], [0, 0, 0]]),
    ],
)
def test_the_first_of_equal_maxima_gets_the_gradient(op_type, attrs, expected):
    sample = Sample(op_type, np.float32([[[[0, 2, 2], [2, 2, 2]]]]), **attrs)
    built = ortgrad.gradient_graph(sample.model(), wrt=["in0"], seed_with_ones=True)
    dx = session(built.model)(sample.feed())[built.grads["in0"]]
    assert dx[0, 0].tolist() == expected


def test_a_long_signal_is_resized_without_a_square_matrix():
    sample = Sample("Resize", floats(1, 1, 100_000), None, None, [1, 1, 150_000], mode="linear")
    assert assert_adjoint(sample, False, np.random.default_rng(0))
