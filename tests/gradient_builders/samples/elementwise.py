import numpy as np

from tests.gradient_builders.sample import Sample, Stored, floats, positive

X = floats(2, 3)
WIDE = floats(2, 4, low=-4.4, high=4.4)
UNIT = floats(2, 3, low=-0.8, high=0.8)


def number(value):
    return np.array(value, np.float32)


SAMPLES = [
    *(Sample(name, X) for name in "Sinh Cosh Atan Asinh Softplus Softsign Mish Selu".split()),
    *(Sample(name, UNIT) for name in "Tan Asin Acos Atanh".split()),
    *(Sample(name, X, alpha=0.7) for name in "LeakyRelu Elu Celu ThresholdedRelu".split()),
    *(Sample(name, positive(3)) for name in "Ceil Floor Sign Hardmax".split()),
    Sample("Round", X / 8),
    Sample("Acosh", positive(2, 3) + 1),
    Sample("Gelu", WIDE, order=3),
    Sample("Gelu", WIDE, approximate="tanh"),
    Sample("HardSigmoid", WIDE, alpha=0.3, beta=0.4),
    Sample("HardSwish", WIDE),
    Sample("Shrink", X, lambd=0.6, bias=0.2),
    Sample("PRelu", floats(2, 3, 2), floats(3, 1)),
    Sample("Softmax", floats(2, 3, 2), axis=0),
    Sample("LogSoftmax", floats(2, 3, 2), axis=1),
    Sample("Clip", X, number(-0.7), number(0.7)),
    Sample("Clip", X, number(0.7), number(-0.7)),
    Sample("Clip", X, None, number(0.7)),
    Sample("Clip", X, number(-0.7)),
    Sample("Clip", X),
    Sample("Max", X, floats(1, 3) / 3 + 0.2, number(-0.6)),
    Sample("Min", floats(2, 1) + 0.3, X),
    Sample("Max", X),
    Sample("Sum", X, floats(3), floats(2, 1)),
    Sample("Mean", X, floats(3), floats(2, 1)),
    Sample("Mod", number([[5.3], [-3.4]]), number([1.5, -2.0]), fmod=1),
    Sample("Pow", X, np.array([2, 3, 0])),
    Sample("Pow", positive(2, 1), number([0.0, 1.0, -0.5])),
    Sample("CastLike", X, floats(1)),
    Sample("Dropout", X, outputs=2),
    Sample.text(
        "Dropout",
        "g () => (y) { y = Dropout (x, ratio, training) }",
        x=X,
        ratio=Stored(number(0.25)),
        training=np.array(False),
    ),
]
