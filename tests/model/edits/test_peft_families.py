"""PEFT's adapters on the exports of onnxruntime-genai's builder, and ortgrad's in PEFT."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from models import families
from ortgrad import LoRA, OrtgradError, optim
from tests.trainer.common import trainer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following"),
]

IDS = np.array([[5, 9, 700, 3, 9, 1023, 41, 8]])
INPUTS = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
# One for each way in which the builder departs from Transformers.
DEPARTING = [
    *((name, "cpu-fp32") for name in ("phi3", "gemma4", "lfm2-moe", "qwen3.5-moe")),
    ("llama3", "fused-gate-up"),
]


def opened(folder, lora, **options):
    return trainer(folder, "causal_lm", optim.SGD(1.0), lora=lora, kernels="portable", **options)


def logits_of(network, ids=IDS):
    import torch

    return network(input_ids=torch.from_numpy(ids), use_cache=False).logits


def assert_same_logits(made, network, form="cpu-fp32", ids=IDS):
    found = made.predict([{"input_ids": ids[0].tolist()}])["logits"]
    expected = logits_of(network, ids).detach().numpy()
    # The runtime rounds the inputs of a 4-bit layer to 8 bits.
    limit = 1e-4 if families.FORMS[form].precision == "fp32" else 0.05
    assert np.linalg.norm(found - expected) < limit * np.linalg.norm(expected)


def with_peft(network, folder, **options):
    """Every weight that trains has moved."""
    import peft
    import torch

    torch.manual_seed(0)
    adapted = peft.get_peft_model(network, peft.LoraConfig(r=2, lora_alpha=3, **options))
    for weight in (x for x in adapted.parameters() if x.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


def in_peft(made, network, folder):
    import peft

    made.export_adapter(folder, "peft")
    return peft.PeftModel.from_pretrained(network, folder)


def move(made):
    made.parameters = made.parameters.vector + np.random.default_rng(1).normal(
        0, 0.1, made.parameters.vector.shape
    ).astype("f")


@pytest.mark.parametrize(("name", "form"), DEPARTING)
def test_a_step_on_an_adapter_of_peft_is_that_of_peft(name, form, built, tmp_path):
    import torch

    folder, network = built(name, form)
    weights = (key.removesuffix(".weight") for key, _ in network.named_parameters())
    norms = [x for x in weights if x.endswith("norm") and not re.search("visual|linear_attn", x)]
    patterns = {"rank_pattern": {r"1\.self_attn\.(q|qkv)_proj": 3}, "alpha_pattern": {"k_proj": 1}}
    theirs = with_peft(
        network, tmp_path / "a", target_modules="all-linear", modules_to_save=norms, **patterns
    )
    made = opened(folder, tmp_path / "a")
    assert_same_logits(made, theirs)

    made.fit([{"input_ids": IDS[0].tolist()}], batch_size=1)
    made.export_adapter(tmp_path / "b", "peft")
    target = torch.from_numpy(IDS[0, 1:])
    torch.nn.functional.cross_entropy(logits_of(theirs)[0, :-1], target).backward()
    expected = {
        key.replace(".modules_to_save", "").replace(".default", ""): (x - x.grad).detach().numpy()
        for key, x in theirs.named_parameters()
        if x.grad is not None
    }
    found = load_file(tmp_path / "b" / "adapter_model.safetensors")
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, atol=1e-3, err_msg=key)
    assert_same_logits(made, in_peft(made, built(name, form)[1], tmp_path / "b"))


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("phi3", LoRA(2, 5)),
        ("phi3", LoRA(2, targets=["q_proj", "v_proj", "up_proj"], rank_pattern={"v_proj": 3})),
        ("phi3", LoRA(2, targets="gate_up_proj", dora=True, rslora=True)),
        ("gemma4", LoRA(2, rslora=True, rank_pattern={"q_proj": 4})),
        ("lfm2-moe", LoRA(2, targets=["w1", "feed_forward.gate"], alpha_pattern={"gate": 1})),
    ],
)
def test_peft_and_the_export_give_the_logits_of_an_adapter(name, lora, built, tmp_path):
    folder, network = built(name)
    move(made := opened(folder, lora))
    assert_same_logits(made, theirs := in_peft(made, network, tmp_path / "peft"))
    made.export(tmp_path / "tuned")
    served = families.served_logits(tmp_path / "tuned", IDS[0].tolist())
    np.testing.assert_allclose(served, logits_of(theirs)[0, -1].detach(), atol=1e-3)
    made.export_adapter(tmp_path / "own")
    assert_same_logits(opened(folder, tmp_path / "own"), theirs)


BOTH = ["embed_tokens", "lm_head"]
VOCABULARIES = {
    "adapted": {"target_modules": BOTH},
    "saved head": {"modules_to_save": ["lm_head"]},
    "both saved": {"modules_to_save": BOTH},
    "saved as one": {"modules_to_save": BOTH, "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [700, 9]},
    "tokens apart": {"trainable_token_indices": {"embed_tokens": [9], "lm_head": [8, 3]}},
}


@pytest.mark.parametrize(
    ("name", "form", "case"),
    [
        *(("llama3", "cpu-int4", case) for case in VOCABULARIES if case != "both saved"),
        *(("llama3", "fused-gate-up", case) for case in ("adapted", "saved head", "tokens")),
        ("llama3", "qdq", "both saved"),
    ],
)
def test_an_adapter_that_changes_the_vocabulary_goes_both_ways(name, form, case, built, tmp_path):
    folder, network = built(name, form)
    options = {"target_modules": ["o_proj"]} | VOCABULARIES[case]
    theirs = with_peft(network, tmp_path / "a", **options)
    made = opened(folder, tmp_path / "a")
    assert_same_logits(made, theirs, form)
    trained = sum(x.numel() for x in theirs.parameters() if x.requires_grad)
    assert made.parameters.vector.size == trained

    move(made)
    assert_same_logits(made, again := in_peft(made, built(name, form)[1], tmp_path / "b"), form)
    made.export_adapter(tmp_path / "own")
    opened(folder, tmp_path / "own").export(tmp_path / "tuned")
    assert_same_logits(opened(tmp_path / "tuned", None), again, form)


@pytest.mark.parametrize(
    ("name", "form"),
    [("llama3", "cpu-int4"), ("phi3", "cpu-fp32")],
)
def test_new_tokens_reach_peft_and_come_back(name, form, built, tmp_path):
    import transformers

    folder, network = built(name, form)
    move(made := opened(folder, LoRA(2), new_tokens=["<tool>", "</tool>"]))
    network.resize_token_embeddings(families.VOCABULARY + 2)
    theirs = in_peft(made, network, tmp_path / "a")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "a")
    ids = np.array([tokenizer.encode("5 <tool>7</tool>", add_special_tokens=False)])
    assert ids.tolist() == [[5, 1024, 7, 1025]]
    assert_same_logits(made, theirs, form, ids)

    theirs.save_pretrained(tmp_path / "a", save_embedding_layers=True)  # as after a resize
    (loaded := opened(folder, tmp_path / "a")).export(tmp_path / "tuned")
    assert_same_logits(loaded, theirs, form, ids)
    assert "<tool>" in (tmp_path / "tuned" / "tokenizer.json").read_text()


def test_adapters_on_experts_are_refused_by_name(tmp_path):
    config = {"peft_type": "LORA", "target_parameters": ["mlp.experts.down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(OrtgradError, match="target_parameters for the experts"):
        trainer(lora=tmp_path)
