import numpy as np

from tests.gradient_builders.sample import Sample, floats


def ml(op_type, *inputs, order=1, **options):
    return Sample(op_type, *inputs, domain="ai.onnx.ml", order=order, **options)


def classifier(post_transform, **labels):
    return ml(
        "LinearClassifier",
        X,
        coefficients=SIX,
        intercepts=[0.5, -0.25],
        post_transform=post_transform,
        outputs=2,
        **labels,
    )


X = floats(2, 3)
SIX = floats(6).tolist()

SAMPLES = [
    ml("Scaler", X, offset=SIX[:3], scale=SIX[3:]),
    ml("Scaler", floats(3), offset=[0.5], scale=[2.0]),
    *(ml("Normalizer", X, norm=norm, order=2) for norm in ("L1", "L2", "MAX")),
    ml("Normalizer", floats(3, high=-0.5), norm="MAX"),
    ml("LinearRegressor", X, coefficients=SIX, intercepts=[1.0, 2.0], targets=2),
    ml("LinearRegressor", floats(6), coefficients=SIX),
    ml("LinearRegressor", X, coefficients=SIX[:3], post_transform="LOGISTIC"),
    ml("LinearRegressor", X, coefficients=SIX, targets=2, post_transform="SOFTMAX"),
    classifier("NONE", classlabels_ints=[4, 7]),
    classifier("LOGISTIC", classlabels_ints=[0, 1]),
    classifier("SOFTMAX", classlabels_strings=["no", "yes"]),
    ml("Imputer", X, imputed_value_floats=[1.0], replaced_value_float=float("nan")),
    ml("Binarizer", X, threshold=0.7),
    ml("ArrayFeatureExtractor", X, np.array([[2], [2]])),
    ml("ArrayFeatureExtractor", floats(3), [1]),
    ml("FeatureVectorizer", X, floats(2, 1), floats(2, 2), inputdimensions=[2, 2, 2]),
]
