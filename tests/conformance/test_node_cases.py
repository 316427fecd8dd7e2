import numpy as np
import pytest

from tests.conformance.node_cases import COUNTED, compare, judge_all
from tests.gradient_builders.sample import Sample, floats
from tests.oracle import session

_TREES = "refused", "tree ensembles are unsupported"
_DILATED = "refused", "with auto_pad and a dilation, runtimes disagree on where the windows lie"
_UNBIASED = "changed", "the running variance is unbiased, as PyTorch's is and ONNX's is not"
_SCORES = "changed", "masked scores are -inf, as the case expects; the runtime's are finite"

FAILURES = {
    "ai_onnx_ml_tree_ensemble_set_membership": _TREES,
    "ai_onnx_ml_tree_ensemble_single_tree": _TREES,
    "attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal": _SCORES,
    "attention_4d_with_past_and_present_qk_matmul_bias_4d_mask_causal": _SCORES,
    "averagepool_1d_dilations_same_lower": _DILATED,
    "averagepool_1d_dilations_same_upper": _DILATED,
    "batchnorm_epsilon_training_mode": _UNBIASED,
    "batchnorm_example_training_mode": _UNBIASED,
}


@pytest.fixture(scope="module")
def counted():
    return {name: verdict for name, verdict in judge_all().items() if verdict.kind in COUNTED}


@pytest.mark.slow
def test_only_the_listed_cases_fail(counted):
    failed = {name: verdict for name, verdict in counted.items() if verdict.kind != "passed"}
    kinds = {name: verdict.kind for name, verdict in failed.items()}
    assert kinds == {name: kind for name, (kind, _) in FAILURES.items()}, failed


@pytest.mark.slow
def test_the_judge_drops_few_cases(counted):
    assert len(counted) > 800


@pytest.mark.parametrize(("factor", "kind"), [(1.0, "passed"), (1.02, "wrong"), (0.0, "wrong")])
def test_the_judge_sees_a_slightly_wrong_rule(factor, kind):
    sample = Sample("Exp", floats(2, 3))
    model = sample.model()
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    rules = {"Exp": lambda ctx, dy: dy * ctx.outputs[0] * factor}
    assert compare(model, session(model), sample.feed(), rules=rules).kind == kind


@pytest.mark.parametrize("op_type", ["Relu", "Abs", "Sign", "Floor"])
def test_the_judge_drops_kinks_and_jumps(op_type):
    sample = Sample(op_type, np.zeros(4, np.float32))
    assert compare(sample.model(), session(sample.model()), sample.feed()).kind == "nowhere smooth"
