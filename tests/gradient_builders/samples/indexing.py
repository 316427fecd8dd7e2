import numpy as np

from tests.gradient_builders.sample import Sample, Stored, floats

X = floats(3, 4)
CUBE = floats(2, 3, 2)
END = 2**62
REDUCTIONS = ["none", "add", "mul", "max", "min"]
REPEATED = np.array([[1, -3, 0], [2, 3, 2], [0, 0, 0]])
UPDATES = floats(3, 3, low=-1.65, high=1.65)


def given(*values):
    """Integers that are only known at run time."""
    return np.array(values, np.int64)


def number(value):
    return np.array(value, np.float32)


SAMPLES = [
    Sample("Gather", X, [1, 2], axis=1),
    Sample("Gather", CUBE, np.array([[2], [-1]], np.int32), axis=-2),
    Sample("GatherElements", X, np.array([[0, 0, -1], [3, 1, 1]]), axis=1),
    Sample("GatherND", CUBE, np.array([[0, 1], [-1, 2], [0, 1]])),
    Sample("GatherND", CUBE, np.array([[[1], [1]], [[-1], [0]]]), batch_dims=1),
    Sample("GatherND", X, [[2, 1], [0, -1]]),
    Sample("Slice", X, [1, -3], [END, -1]),
    Sample("Slice", X, [0, 1], [END, 3], [0, -1], [1, 1]),
    Sample("Slice", X, [-1], [-END], [1], [-1]),
    Sample("Slice", X, [7], [9], [1]),
    Sample("Slice", X, [7], [9], [1], [2]),
    Sample("Slice", X, [0, -3], [END, END], [0, 1], [2, 4]),
    Sample("Slice", X, given(1), given(-1), [1], [3]),
    Sample("Slice", X, given(-9, 1), given(2, 99), [0, 1]),
    Sample("Slice", X, given(3), given(-9), [1], given(-2)),
    Sample("Slice", X, given(1, -1), given(3, 0), given(-1, 0), given(1, -1)),
    Sample("Slice", X, *(Stored(np.array([n], np.int32)) for n in (1, 4, 1, 2))),
    Sample("Pad", X, [1, 0, 0, 2]),
    Sample("Pad", X, given(-1, 2), number(0.5), [-1]),
    Sample("Pad", X, [1, -1, -1, 1], number([0.5])),
    *(Sample("Pad", X, [2, 1, 1, 3], mode=mode) for mode in ("reflect", "edge", "wrap")),
    Sample("Pad", X, given(-1, 2), None, given(1), mode="reflect"),
    Sample("CenterCropPad", X, [5, 2]),
    Sample("Compress", X, np.array([True, False, True]), axis=1),
    Sample("Compress", X, np.array([False, True, True, False, True])),
    Sample("TopK", X, [2], outputs=2),
    Sample("TopK", X, given(2), axis=0, largest=0, outputs=2),
    Sample("Unique", X),
    Sample("Unique", X, axis=1, outputs=4),
    *(Sample("ScatterElements", X, REPEATED, UPDATES, axis=1, reduction=r) for r in REDUCTIONS),
    Sample(
        "ScatterElements",
        number([0, 2, 3]),
        given(0, 1, 1, 2, 2, 2),
        number([2, 0, 3, 0, 0, 1.5]),
        reduction="mul",
    ),
    *(
        Sample("ScatterND", X, np.array([[2], [0], [-1]]), floats(3, 4, salt=1) + 0.15, reduction=r)
        for r in REDUCTIONS[1:]
    ),
    Sample("ScatterND", CUBE, np.array([[[0, 1, 1], [1, -1, 0]]]), floats(1, 2)),
    Sample("Tile", floats(2, 3), [2, 1]),
    Sample("Tile", floats(2, 1), given(2, 3)),
    Sample("Trilu", CUBE),
    Sample("Trilu", X, np.array(-1), upper=0),
    Sample("ReverseSequence", X, given(2, 4, 1), batch_axis=0, time_axis=1),
    Sample("Flatten", CUBE, axis=0),
    Sample("Squeeze", floats(2, 1, 3), given(1)),
    Sample("Unsqueeze", X, [-1, 0]),
    Sample("Transpose", CUBE),
    Sample("Split", X, axis=-1, num_outputs=2, outputs=2),
    Sample("OneHot", np.array([[0, -1], [5, 1]]), 3, floats(2), axis=1),
    Sample("Range", number(0.5), number(2.9), number(0.7)),
]
