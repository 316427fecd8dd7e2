"""Quantization-aware training, against PyTorch's learnable fake quantization."""

import numpy as np
import pytest

from ortgrad import OrtgradError, optim
from tests.graphs import normal, parse
from tests.trainer.common import plain_session, stored, trainer

INTEGERS = np.array([[-7, 3], [2, 7], [0, -4]], np.int8)
SCALES = np.array([0.1, 0.2], "f")
BATCH = {"x": normal(16, 3).astype("f"), "target": normal(16, 2, seed=1).astype("f")}


def model(domain=""):
    made = parse(
        """g (float[N, 3] x) => (float[N, 2] y) {
            q = QuantizeLinear(x, x_scale, x_zero)
            rounded = DequantizeLinear(q, x_scale, x_zero)
            real = DequantizeLinear<axis=1>(w_quantized, w_scale)
            y = MatMul(rounded, real)
        }""",
        w_quantized=INTEGERS,
        w_scale=SCALES,
        x_scale=np.array(0.01, "f"),  # which clips some of x
        x_zero=np.array(0, np.int8),
    )
    made.opset_import.add(domain="com.microsoft", version=1)
    for node in made.graph.node[:3]:
        node.domain = domain
    return made


each_domain = pytest.mark.parametrize("domain", ["", "com.microsoft"])


@pytest.mark.slow
@each_domain
def test_the_gradients_are_those_of_learned_step_sizes(domain):
    import torch

    weight = INTEGERS * SCALES + np.array([[-0.3, 0.03], [0.02, 0.5], [-0.04, 0.07]], "f")
    made = trainer(model(domain), "mse", qat=True)
    made.parameters["w"] = weight
    found = made.gradients(BATCH)

    w, of_w, of_x = (torch.tensor(a, requires_grad=True) for a in (weight, SCALES, [0.01]))
    x, target = map(torch.from_numpy, BATCH.values())
    x = torch._fake_quantize_learnable_per_tensor_affine(x, of_x, torch.zeros(1), -128, 127)
    real = torch._fake_quantize_learnable_per_channel_affine(w, of_w, torch.zeros(2), 1, -7, 7)
    torch.nn.functional.mse_loss(x @ real, target).backward()
    expected = {"w": w.grad, "w_scale_log": of_w.grad * of_w, "x_scale_log": (of_x.grad * of_x)[0]}
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient.detach(), atol=1e-5, err_msg=name)


@each_domain
def test_the_export_is_integers_again_and_gives_what_was_trained(tmp_path, domain):
    made = trainer(model(domain), "mse", optim.Adam(0.02), qat=True)
    made.fit(BATCH, 20)
    made.export(tmp_path / "out.onnx")
    weights = stored(tmp_path / "out.onnx")
    assert weights.keys() == stored(model()).keys()
    assert weights["w_quantized"].dtype == np.int8 and (weights["w_quantized"] != INTEGERS).any()
    x = {"x": BATCH["x"]}
    (served,) = plain_session(tmp_path / "out.onnx").run(None, x)
    np.testing.assert_allclose(served, made.predict(x)["y"], atol=1e-5)


def test_a_float_model_is_refused():
    with pytest.raises(OrtgradError, match="QDQ format"):
        trainer(qat=True)
