import numpy as np

from tests.gradient_builders.sample import Fixed, Sample, Stored, floats, positive

X = floats(2, 3, 4)
SCALE, BIAS = floats(3), floats(3, salt=1)
TARGET = np.array([[0, 2, 1, 1], [2, -100, 0, 2]])
TRAINING = """g () => (y) {
    y, next_mean, next_variance = BatchNormalization <training_mode = 1> (x, s, b, mean, variance)
}"""

SAMPLES = [
    Sample("LayerNormalization", floats(2, 4), Fixed(floats(4)), floats(4, salt=1), order=3),
    Sample("LayerNormalization", X, floats(3, 4), axis=1, epsilon=0.1, outputs=3),
    Sample("LayerNormalization", X, floats(3, 1), floats(1, 4), axis=-2),
    Sample.text(
        "LayerNormalization",
        "g () => (r) { x = Add (a, b) y, m, r = LayerNormalization (x, s) }",
        a=X,
        b=floats(4),
        s=positive(4),
    ),
    Sample("BatchNormalization", X, SCALE, BIAS, floats(3, salt=2), positive(3), epsilon=0.1),
    Sample("BatchNormalization", floats(2, 3), SCALE, BIAS, floats(3, salt=2), positive(3)),
    *(
        Sample.text(
            "BatchNormalization",
            TRAINING,
            x=x,
            s=SCALE,
            b=BIAS,
            mean=Stored(floats(3)),
            variance=Stored(positive(3)),
        )
        for x in (floats(2, 3, 2, 2), floats(5, 3))
    ),
    Sample("InstanceNormalization", X, SCALE, BIAS, epsilon=0.1),
    Sample(
        "GroupNormalization",
        floats(2, 4, 2),
        floats(4),
        floats(4, salt=1),
        num_groups=2,
        stash_type=11,
    ),
    Sample("MeanVarianceNormalization", floats(2, 2, 2, 2)),
    Sample("MeanVarianceNormalization", X, axes=[-1]),
    Sample("LpNormalization", X, axis=1, p=1),
    Sample("LpNormalization", X),
    Sample("NegativeLogLikelihoodLoss", floats(2, 3), np.array([2, 0]), reduction="sum"),
    Sample("NegativeLogLikelihoodLoss", X, TARGET, positive(3), ignore_index=-100),
    Sample("SoftmaxCrossEntropyLoss", floats(2, 3), np.array([2, 0], np.int32), outputs=2),
    Sample("SoftmaxCrossEntropyLoss", X, TARGET, positive(3), ignore_index=-100, reduction="none"),
]
