import numpy as np

from tests.gradient_builders.sample import Fixed, Sample, floats, positive

BROADCASTS = [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1, 3), (4, 1)), ((), (2, 3)), ((1, 3), (2, 3))]
PRODUCTS = [
    ((2, 3), (3, 4)),
    ((2, 2, 3), (3, 4)),
    ((2, 1, 2, 3), (3, 3, 2)),
    ((3,), (2, 3, 2)),
    ((2, 2, 3), (3,)),
    ((3,), (3,)),
    ((3,), (3, 2)),
]

SAMPLES = [
    *(
        Sample(name, floats(*a), positive(*b))
        for name in ("Add", "Sub", "Div")
        for a, b in BROADCASTS
    ),
    *(Sample("Mul", floats(*a), positive(*b), order=3) for a, b in BROADCASTS),
    *(Sample("MatMul", floats(*a), floats(*b, salt=1), order=3) for a, b in PRODUCTS),
    *(Sample(name, floats(2, 3), order=3) for name in ("Sigmoid", "Tanh", "Softmax")),
    *(
        Sample(name, floats(2, 3))
        for name in ["Identity", "Neg", "Abs", "Exp", "Erf", "Sin", "Cos", "Relu", "LogSoftmax"]
    ),
    *(Sample(name, positive(2, 3)) for name in ("Reciprocal", "Sqrt", "Log")),
    Sample("Pow", positive(2, 3), floats(3)),
    Sample("Where", floats(2, 3) > 0, floats(3), floats(2, 1)),
    *(
        Sample(
            "Gemm",
            floats(3, 3),
            Fixed(floats(3, 3, salt=1)),
            floats(3),
            transA=a,
            transB=b,
            alpha=0.5,
            beta=2.0,
        )
        for a in (0, 1)
        for b in (0, 1)
    ),
    Sample("Reshape", floats(2, 3, 2), [0, -1]),
    Sample("Transpose", floats(2, 3, 4), perm=[1, 2, 0]),
    Sample("Expand", floats(3, 1), [2, 1, 4]),
    Sample("Concat", floats(2, 3), floats(2, 1), axis=-1),
    Sample("Split", floats(2, 5), [2, 3], axis=1, outputs=2),
    Sample("Gather", floats(4, 3), np.array([[0, 2], [2, -1]])),
    Sample("Gather", floats(4, 3), np.array([0, 2, 2]), axis=1),
    Sample("Gather", floats(4, 3), -1, axis=1),
    Sample("Slice", floats(4, 5), [1], [3], [1]),
    Sample("Slice", floats(4, 5), [-1, 1], [0, 9], [0, 1], [-2, 2]),
    Sample("ReduceSum", floats(2, 3, 4), [0, -1], keepdims=0),
    Sample("ReduceMean", floats(2, 3, 4), axes=[1], opset=11),
    Sample("Softmax", floats(2, 3, 2), axis=1, opset=11),
]
