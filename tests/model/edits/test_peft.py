"""Adapters that PEFT and ONNX Runtime load, and PEFT's that ortgrad does."""

import json

import numpy as np
import onnxruntime
import pytest

from ortgrad import LoRA, OrtgradError, optim
from tests.graphs import normal
from tests.trainer.common import plain_session, trainer

pytestmark = pytest.mark.slow

BATCH = {"x": normal(5, 3, 6).astype("f"), "target": normal(5, 3, 4, seed=1).astype("f")}
X = {"x": BATCH["x"]}
VARIANTS = [{}, {"rslora": True}, {"dora": True}]


def network():
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(6, 8), torch.nn.Linear(8, 4, bias=False)

        def forward(self, x):
            return self.down(self.up(x).tanh())

    torch.manual_seed(0)
    return Network().eval()


@pytest.fixture
def model(tmp_path):
    import torch

    names = {"input_names": ["x"], "output_names": ["y"]}
    path = tmp_path / "network.onnx"
    torch.onnx.export(network(), (torch.from_numpy(X["x"]),), path, dynamo=False, **names)
    return path


def tuned(model, **options):
    made = trainer(model, "mse", optim.Adam(0.05), lora=LoRA(2, 6, ["up", "down"], **options))
    for _ in range(4):
        made.step(BATCH)
    return made


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_peft_and_the_merged_model_give_the_same(model, options, tmp_path):
    import peft
    import torch

    made = tuned(model, **options)
    made.export_adapter(tmp_path / "adapter", "peft")
    made.export(tmp_path / "merged.onnx")
    theirs = peft.PeftModel.from_pretrained(network(), tmp_path / "adapter")
    expected = theirs(torch.from_numpy(X["x"])).detach().numpy()
    assert np.abs(expected - plain_session(model).run(None, X)[0]).max() > 0.1
    np.testing.assert_allclose(made.predict(X)["y"], expected, atol=1e-5)
    merged = plain_session(tmp_path / "merged.onnx").run(None, X)[0]
    np.testing.assert_allclose(merged, expected, atol=1e-5)


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_an_adapter_of_peft_has_its_gradients(model, options, tmp_path):
    import peft
    import torch

    flags = {f"use_{name}": value for name, value in options.items()}
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["up", "down"], **flags)
    theirs = peft.get_peft_model(network(), config)
    trained = {name: x for name, x in theirs.named_parameters() if x.requires_grad}
    for x in trained.values():
        x.data += 0.3 * torch.randn_like(x)
    theirs.save_pretrained(tmp_path / "adapter")
    x, target = map(torch.from_numpy, BATCH.values())
    torch.nn.functional.mse_loss(theirs(x), target).backward()

    found = trainer(model, "mse", lora=tmp_path / "adapter").gradients(BATCH)
    assert len(found) == len(trained)
    for name, weight in trained.items():
        own = ".".join(name.split(".")[2:4]).removesuffix("_vector")
        np.testing.assert_allclose(found[own], weight.grad.numpy().T, atol=1e-5, err_msg=own)


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_the_runtime_switches_an_adapter_on_and_off(model, options, tmp_path):
    made = tuned(model, **options)
    made.export_adapter(tmp_path / "served.onnx_adapter", "onnx")
    session = plain_session(tmp_path / "served.onnx")
    np.testing.assert_allclose(session.run(None, X), plain_session(model).run(None, X), atol=1e-5)
    adapter, switched = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(tmp_path / "served.onnx_adapter"))
    switched.add_active_adapter(adapter)
    np.testing.assert_allclose(session.run(None, X, switched)[0], made.predict(X)["y"], atol=1e-5)


def test_dropout_acts_on_the_adapter_in_training_alone(model):
    dropping, plain = tuned(model, dropout=0.5), tuned(model)
    untrained = trainer(model, "mse", lora=LoRA(2, dropout=0.5))
    base = trainer(model, "mse").evaluate(BATCH)["loss"]
    assert untrained.gradients(BATCH).loss == pytest.approx(base)
    plain.parameters = dropping.parameters
    assert dropping.evaluate(BATCH) == pytest.approx(plain.evaluate(BATCH))
    assert dropping.gradients(BATCH).loss != pytest.approx(plain.gradients(BATCH).loss, rel=1e-3)


@pytest.mark.parametrize("start", [True, False, "gaussian", "orthogonal", "mica", "nora"])
def test_initialisations_that_leave_the_base_alone_give_the_outputs_of_peft(model, start, tmp_path):
    import peft
    import torch

    config = peft.LoraConfig(r=2, target_modules=["up", "down"], init_lora_weights=start)
    theirs = peft.get_peft_model(network(), config)
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    theirs.save_pretrained(tmp_path / "adapter")
    expected = theirs(torch.from_numpy(X["x"])).detach().numpy()
    ours = trainer(model, "mse", lora=tmp_path / "adapter").predict(X)["y"]
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("init_lora_weights", start) for start in ("pissa_niter_4", "astra", "of_next_year")],
        ("layer_replication", [[0, 1]]),
        ("lora_bias", True),
        ("use_what_comes_next", True),
    ],
)
def test_what_is_not_known_to_be_harmless_is_refused(option, value, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", option: value}))
    with pytest.raises(OrtgradError, match=value if isinstance(value, str) else option):
        trainer(lora=tmp_path)
