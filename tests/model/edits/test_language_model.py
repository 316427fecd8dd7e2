"""A small Llama from onnxruntime-genai's builder, beside the same in Transformers and PEFT."""

import json

import numpy as np
import onnxruntime
import pytest

from models import genai
from ortgrad import LoRA, optim
from ortgrad.cli import main
from tests.model.edits.test_views import view
from tests.trainer.common import plain_session, trainer

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(1000, size=(2, 9))
INPUTS = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
BATCH = {**INPUTS, "target": IDS}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    import torch
    import transformers

    folder, published = tmp_path_factory.mktemp("llama") / "source", genai.smollm2_source()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.from_pretrained(published, dtype="float32", **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(published).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(source):
    return genai.built(source, source.parent / "fp32", "fp32")


def network(source):
    import transformers

    return transformers.LlamaForCausalLM.from_pretrained(source)


def loss_of(module):
    import torch

    return module(torch.from_numpy(IDS), labels=torch.from_numpy(IDS)).loss


def tuned(folder, lora):
    made = trainer(folder, "causal_lm", optim.Adam(0.02), lora=lora)
    first = made.step(BATCH)
    assert min(made.step(BATCH) for _ in range(3)) < first - 0.1
    return made


@pytest.mark.parametrize(
    "lora",
    [
        LoRA(4),
        LoRA(4, 8, "all-linear", rslora=True),
        LoRA(4, 8, ["q_proj", "v_proj"], dora=True),
        LoRA(4, 8, "qkv_proj"),
    ],
    ids=lambda lora: str(lora.targets),
)
def test_peft_gets_the_same_loss_from_an_exported_adapter(lora, source, folder, tmp_path):
    import peft

    made = tuned(folder, lora)
    made.export_adapter(tmp_path / "adapter", "peft")
    theirs = peft.PeftModel.from_pretrained(network(source), tmp_path / "adapter")
    assert loss_of(theirs).item() == pytest.approx(made.evaluate(BATCH)["loss"], abs=1e-4)


@pytest.mark.parametrize("targets", [["k_proj", "v_proj", "down_proj"], "all-linear"], ids=str)
def test_an_adapter_of_peft_has_its_gradients(targets, source, folder, tmp_path):
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    theirs = peft.get_peft_model(network(source), config)
    theirs.save_pretrained(tmp_path / "adapter")
    (loss := loss_of(theirs)).backward()
    expected = {name: x.grad.numpy() for name, x in theirs.named_parameters() if x.requires_grad}

    found = trainer(folder, "causal_lm", lora=tmp_path / "adapter").gradients(BATCH)
    assert found.loss == pytest.approx(loss.item(), abs=1e-4)
    assert len(found) == len(expected)
    for name, gradient in expected.items():
        *_, layer, _, module, factor, _, _ = name.split(".")
        (own,) = (n for n in found if f".{layer}." in n and f".{module}." in n and factor in n)
        np.testing.assert_allclose(found[own], gradient.T, atol=1e-4, err_msg=own)


def test_the_runtime_switches_the_adapter_on_and_off(folder, tmp_path):
    made = tuned(folder, LoRA(4, 8, ["q_proj", "v_proj", "up_proj"]))
    made.export_adapter(tmp_path / "served.onnx_adapter", "onnx")
    base, served = map(plain_session, (folder / "model.onnx", tmp_path / "served.onnx"))
    caches = (x.name for x in base.get_inputs() if x.name not in INPUTS)
    feeds = INPUTS | dict.fromkeys(caches, np.zeros((2, 2, 0, 16), "f"))
    adapter, switched = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(tmp_path / "served.onnx_adapter"))
    switched.add_active_adapter(adapter)
    on, off = (served.run(["logits"], feeds, how)[0] for how in (switched, None))
    np.testing.assert_allclose(on, made.predict(INPUTS)["logits"], atol=1e-3)
    np.testing.assert_allclose(off, base.run(["logits"], feeds)[0], atol=1e-3)


def test_its_views_decode_with_the_cache_and_give_the_base_model(source, folder):
    import torch

    made = tuned(folder, LoRA(4, 8, "all-linear"))
    run, whole = view(made, cache=True), made.predict(INPUTS)["logits"]
    names = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    found = {f"present.{name}": np.zeros((2, 2, 0, 16), "f") for name in names}
    for at in range(IDS.shape[1]):
        cache = {f"past_key_values.{name}": found[f"present.{name}"] for name in names}
        mask = np.ones((2, at + 1), np.int64)
        found = run({"input_ids": IDS[:, at : at + 1], "attention_mask": mask, **cache})
        np.testing.assert_allclose(found["logits"][:, 0], whole[:, at], atol=1e-3)
    base = network(source)(torch.from_numpy(IDS)).logits.detach()
    np.testing.assert_allclose(view(made, adapters=False)(INPUTS)["logits"], base, atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_one_command_gives_a_folder_that_answers_as_it_was_taught(precision, source, tmp_path):
    base = genai.built(source, source.parent / precision, precision)
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Ahoy!"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    # A random last layer cannot make any token likely, so it is adapted although it is tied.
    options = "--lora 8 --lora-targets * --lr 0.02 --epochs 40 --threads 1".split()
    files = [base, "--data", tmp_path / "chat.jsonl", "-o", tmp_path / "tuned"]
    assert main(["train", *map(str, files), *options]) == 0
    assert (
        genai.answers(tmp_path / "tuned", ["Hello"]) == ["Ahoy!"] != genai.answers(base, ["Hello"])
    )
