import numpy as np

from tests.gradient_builders.sample import Sample, floats, positive

X = floats(2, 3, 2)
NAMES = "Mean SumSquare L1 L2 LogSumExp Max Min Prod".split()
ZEROS = np.array([[2, 3, -1], [0, 3, 2], [0, 0, 2], [0, 0, 0]], np.float32)
EQUATIONS = {
    "ij,jk->ik": [(2, 3), (3, 2)],
    "bi, bj": [(2, 3), (2, 2)],
    "...ij,...jk->...ik": [(2, 1, 2, 3), (1, 2, 3, 2)],
    "i...,i->...": [(2, 3), (2,)],
    "...ii->...i": [(2, 3, 3)],
    "ii": [(3, 3)],
    "iji,j->i": [(2, 3, 2), (3,)],
    "ij->": [(2, 3)],
    "ij,k->kj": [(2, 3), (2,)],
    "ij,ij->i": [(2, 1), (2, 3)],
    "a,aB,B->": [(2,), (2, 3), (3,)],
    ",i->i": [(), (3,)],
}

SAMPLES = [
    *(Sample(f"Reduce{name}", X, [0, -1], keepdims=0) for name in NAMES),
    *(Sample(f"Reduce{name}", X, np.array([1])) for name in ("Sum", "Mean", "Max", "Prod")),
    *(Sample(f"Reduce{name}", floats(2, 2), keepdims=0) for name in ("Mean", "L2", "LogSumExp")),
    *(
        Sample(f"Reduce{name}", X, np.zeros(0, np.int64), noop_with_empty_axes=noop, keepdims=0)
        for name in ("Mean", "Max")
        for noop in (0, 1)
    ),
    Sample("ReduceLogSum", positive(2, 3), [1], keepdims=0),
    Sample("ReduceProd", ZEROS, [1], order=3),
    Sample("CumSum", X, 1),
    Sample("CumSum", X, np.array(-2), exclusive=1, reverse=1),
    *(
        Sample("Einsum", *(floats(*s, salt=i) for i, s in enumerate(shapes)), equation=equation)
        for equation, shapes in EQUATIONS.items()
    ),
    Sample("Det", floats(2, 3, 3)),
    Sample("Det", np.array([[1, 2], [2, 4]], np.float32)),
    Sample("Det", floats(1, 1)),
    Sample("Gemm", floats(2, 3), floats(3, 2)),
    Sample("Gemm", floats(2, 3), floats(3, 2), floats(2, 1)),
]
