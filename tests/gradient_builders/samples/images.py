"""Resizing, sampling, rearranging pixels, and Fourier transforms."""

import numpy as np

from tests.gradient_builders.sample import Fixed, Sample, Stored, floats, positive


def stored(*values):
    return Stored(np.array(values, np.float32))


def resize(shape, scales=None, sizes=None, roi=None, coordinates="half_pixel", **attrs):
    inputs = [roi and stored(*roi), scales and stored(*scales), *[sizes] * bool(sizes)]
    return Sample(
        "Resize", floats(*shape), *inputs, coordinate_transformation_mode=coordinates, **attrs
    )


def moving(shape, scales, roi=None, coordinates="half_pixel", **attrs):
    """A Resize whose scales and region are differentiated too."""
    settings = [x and Fixed(np.array(x, np.float32)) for x in (roi, scales)]
    attrs |= {"axes": [2, 3], "coordinate_transformation_mode": coordinates}
    return Sample("Resize", floats(1, 1, *shape), *settings, order=1, **attrs)


def between_pixels(*shape, reach=2):
    """Places that lie at least 0.2 from any whole or half number, where interpolation has kinks."""
    rng = np.random.default_rng(0)
    halves = rng.integers(-2 * reach, 2 * reach, shape)
    return (halves / 2 + rng.uniform(0.2, 0.3, shape)).astype(np.float32)


def grid_sample(shape, counts, align_corners=0, **attrs):
    sizes = np.array(shape[:1:-1], np.float32)
    places = between_pixels(shape[0], *counts, len(sizes), reach=5) + 1
    grid = 2 * places / (sizes - 1) - 1 if align_corners else (2 * places + 1) / sizes - 1
    return Sample("GridSample", floats(*shape), grid, align_corners=align_corners, **attrs)


def roi_align(**attrs):
    rois = stored([0.3, 0.6, 3.4, 2.2], [-2.6, 1.1, 6.3, 5.4], [1.2, 1.3, 1.6, 1.5])
    images = np.array([1, 0, 1])
    return Sample(
        "RoiAlign",
        floats(2, 2, 4, 4, salt=1),
        rois,
        images,
        output_height=2,
        output_width=3,
        **attrs,
    )


CROP = {"coordinates": "tf_crop_and_resize", "extrapolation_value": 3.0}

SAMPLES = [
    resize((2, 2, 2, 3), [1, 1, 2, 2], coordinates="asymmetric", nearest_mode="floor"),
    resize((2, 3, 5), [1.5, 0.7, 1.3], nearest_mode="round_prefer_ceil"),
    resize((1, 2, 3, 4), sizes=[1, 2, 5, 3], mode="linear", coordinates="align_corners"),
    resize((1, 3, 4, 2), [1, 1.2, 0.6, 1], mode="linear", coordinates="half_pixel_symmetric"),
    resize((1, 1, 3, 3), [1, 1, 1.2, 1.1], mode="linear"),  # the runtime only copies this one
    resize((1, 1, 2, 3, 3), sizes=[3, 1, 4], axes=[2, 3, 4], mode="linear"),
    resize((2, 2, 7), [1, 1, 1.7], mode="linear", coordinates="pytorch_half_pixel"),
    resize((1, 1, 4, 5), [1, 1, 1.6, 0.7], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    resize((1, 1, 6, 5), sizes=[1, 1, 2, 3], mode="cubic", antialias=1),
    resize((1, 1, 5, 3), sizes=[4, 4], axes=[3, 2], keep_aspect_ratio_policy="not_larger"),
    resize(
        (1, 1, 5, 3),
        sizes=[4, 4],
        axes=[2, 3],
        mode="linear",
        keep_aspect_ratio_policy="not_smaller",
    ),
    resize(
        (1, 1, 4, 4),
        sizes=[1, 1, 3, 5],
        roi=[0, 0, 0.2, -0.3, 1, 1, 1.3, 0.8],
        mode="linear",
        **CROP,
    ),
    moving((3, 4), [1.78, 0.62], mode="linear"),
    moving((4, 3), [1.37, 1.45], mode="cubic", coordinates="half_pixel_symmetric"),
    moving((4, 2), [0.64, 1.71], mode="cubic", coordinates="asymmetric", exclude_outside=1),
    moving((4, 2), [0.87, 1.72], mode="cubic", coordinates="pytorch_half_pixel", antialias=1),
    moving((4, 4), [0.87, 1.37], roi=[0.2, -0.3, 1.3, 0.8], mode="linear", **CROP),
    Sample.text(
        "Pad",
        """turn (x) => (float[?, ?] y) <int64[4] pads = {1, 0, 2, 0}, int64[2] axes = {1, 0}> {
            turned = Transpose(x)  padded = Pad(turned, pads, "", axes)  y = Transpose(padded)
        }""",
        x=floats(2, 3),
    ),
    grid_sample((2, 2, 3, 4), (2, 3)),
    grid_sample((1, 2, 3, 4), (3, 3), padding_mode="border", align_corners=1),
    grid_sample((1, 1, 4, 3), (3, 3), mode="cubic", padding_mode="reflection"),
    grid_sample((1, 1, 4, 3), (3, 3), mode="cubic", padding_mode="border"),
    grid_sample((1, 2, 3, 3), (3, 3), mode="nearest", padding_mode="reflection", align_corners=1),
    grid_sample((1, 1, 2, 3, 3), (1, 2, 3), padding_mode="reflection"),
    Sample("AffineGrid", floats(2, 2, 3), [2, 1, 3, 4]),
    Sample("AffineGrid", floats(1, 3, 4), [1, 1, 2, 3, 2], align_corners=1),
    roi_align(),
    Sample(
        "RoiAlign",
        floats(1, 2, 4, 4),
        np.array([[0.3, 0.6, 3.4, 2.2], [1.2, 1.0, 2.6, 4.8]], np.float32),
        np.array([0, 0]),
        output_height=2,
    ),
    roi_align(
        sampling_ratio=2, spatial_scale=0.5, coordinate_transformation_mode="output_half_pixel"
    ),
    roi_align(mode="max", sampling_ratio=1),
    Sample(
        "MaxRoiPool",
        floats(2, 2, 4, 5),
        stored([1, 0, 1, 7, 5], [0, 3, 3, 20, 20], [1, -3, 2, 2, 2]),
        pooled_shape=[2, 3],
        spatial_scale=0.5,
    ),
    Sample(
        "DeformConv",
        floats(1, 2, 3, 3),
        Fixed(floats(2, 1, 2, 1)),
        between_pixels(1, 8, 2, 2, reach=1),
        Fixed(floats(2)),
        positive(1, 4, 2, 2),
        group=2,
        offset_group=2,
        strides=[1, 2],
        dilations=[2, 1],
        pads=[1, 0, 0, 1],
    ),
    Sample(
        "Col2Im",
        floats(2, 8, 4),
        [3, 4],
        [2, 2],
        strides=[1, 2],
        dilations=[2, 1],
        pads=[1, 0, 0, 1],
    ),
    Sample(
        "Col2Im", floats(1, 4, 8), [2, 3, 2], [2, 2, 1], strides=[1, 2, 1], pads=[1, 0, 0, 0, 1, 0]
    ),
    Sample("LRN", floats(2, 4, 2, 2), size=3, alpha=0.8, beta=0.6, bias=1.5),
    Sample("DepthToSpace", floats(1, 8, 2, 1), blocksize=2),
    Sample("DepthToSpace", floats(1, 8, 1, 2), blocksize=2, mode="CRD"),
    Sample("SpaceToDepth", floats(1, 2, 2, 4), blocksize=2),
    Sample("CenterCropPad", floats(5, 2, 2), [2, 5], axes=[0, -1]),
    Sample("DFT", floats(2, 5, 2)),
    Sample("DFT", floats(1, 4, 2, 1), None, 1, onesided=1),
    Sample("DFT", floats(2, 3, 2, 1), None, np.array(-3), onesided=1),
    Sample("DFT", floats(1, 3, 1), 7, onesided=1),
    Sample("DFT", floats(1, 6, 2), 4, -2, inverse=1),
    Sample("DFT", floats(2, 3, 2), inverse=1, onesided=1),
    Sample("DFT", floats(1, 3, 2), 5, inverse=1, onesided=1),
    Sample("STFT", floats(2, 9, 1), 2, Fixed(positive(4))),
    Sample("STFT", floats(2, 8, 2), 3, None, 5, onesided=0),
]
