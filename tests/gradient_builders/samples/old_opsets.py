import numpy as np

from tests.gradient_builders.sample import Sample, Stored, floats, positive


def stored(*values):
    return Stored(np.array(values, np.float32))


def old(opset, op_type, *inputs, **options):
    """What an upgrade makes has rows of its own for the second order."""
    return Sample(op_type, *inputs, opset=opset, order=1, **options)


def statistics(*shape):
    return floats(*shape), floats(*shape, salt=1), floats(*shape, salt=2), positive(*shape)


IMAGE = floats(1, 1, 3, 4)
SPARE_MASK = """<ir_version: 5, opset_import: ["" : 9]>
    g () => (float[?, ?] y) { y, mask = Dropout<ratio = 0.3>(x) }"""
TRAINING = """<ir_version: 5, opset_import: ["" : 9]>
    g () => (float[?, ?] y) { y, a, b, c, d = BatchNormalization(x, scale, bias, mean, var) }"""

SAMPLES = [
    old(11, "Split", floats(2, 5), split=[2, 3], axis=1, outputs=2),
    old(11, "Split", floats(4, 2), outputs=2),
    old(13, "Split", floats(2, 6), axis=-1, outputs=3),
    old(13, "Split", floats(5), [1, 4], outputs=2),
    old(9, "Slice", floats(3, 4), starts=[1, -3], ends=[100, -1]),
    old(9, "Slice", floats(3, 4), starts=[1], ends=[3], axes=[1]),
    old(7, "Clip", floats(2, 3), min=0.0),
    old(10, "Clip", floats(2, 4), min=-1.0, max=1.0),
    old(10, "Pad", floats(2, 3), pads=[1, 0, 0, 2], value=1.5),
    old(7, "Pad", floats(2, 3), pads=[0, 1, 0, 2], mode="reflect"),
    old(9, "TopK", floats(4, 2), k=2, axis=0, outputs=2),
    old(10, "Scatter", floats(2, 3), np.array([[2], [0]]), floats(2, 1), axis=1),
    old(11, "Softmax", floats(2, 2, 3)),
    old(11, "LogSoftmax", floats(2, 2, 3), axis=0),
    old(11, "Squeeze", floats(1, 2, 1), axes=[-1]),
    old(11, "Unsqueeze", floats(2), axes=[0, 2]),
    old(11, "ReduceSum", floats(2, 3), axes=[1], keepdims=0),
    old(17, "ReduceMax", floats(2, 3)),
    Sample.text("Dropout", SPARE_MASK, x=floats(2, 3), order=1),
    old(9, "BatchNormalization", floats(2, 3, 2), *statistics(3), epsilon=0.1),
    old(7, "BatchNormalization", floats(2, 3, 2), *statistics(3, 2), spatial=0),
    Sample.text(
        "BatchNormalization",
        TRAINING,
        x=floats(4, 2),
        scale=floats(2),
        bias=floats(2, salt=1),
        mean=stored(0, 1),
        var=stored(1, 2),
        order=1,
    ),
    old(16, "LayerNormalization", floats(2, 3), floats(3), floats(3, salt=1), epsilon=0.1),
    old(7, "Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5]),
    old(9, "Upsample", IMAGE, stored(1, 1, 2, 1.5), mode="linear"),
    old(10, "Resize", floats(1, 1, 5, 3), stored(1, 1, 0.7, 1.7)),
    old(10, "Resize", IMAGE, stored(1, 1, 0.7, 1.7), mode="linear"),
    old(11, "Resize", IMAGE, stored(), stored(), [1, 1, 4, 3], mode="linear"),
    old(16, "GridSample", IMAGE, floats(1, 2, 2, 2, low=-0.9, high=0.9), mode="bicubic"),
    old(10, "RoiAlign", IMAGE, stored([0.3, 0.2, 2.6, 1.9]), [0], output_width=2),
    old(17, "DFT", floats(1, 3, 2, 1)),
]
