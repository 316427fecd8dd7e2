"""Every mechanism of the builder's language models trains, generates and is served.

With ORTGRAD_ALL_FAMILIES=1, every family runs in each of its forms.
"""

import functools
import os

import pytest

from models import families
from models.families import FAMILIES, FORMS
from ortgrad import LoRA, optim
from tests.compiler.native import functions_run, watching
from tests.trainer.common import trainer

EVERY = [(name, form) for name, family in FAMILIES.items() for form in family.forms]
CUT_DOWN = [
    ("gemma2", "cpu-fp32"),  # a windowed cache, and both caps
    ("gemma4", "cuda-fp16"),  # heads of two sizes
    ("gpt-oss", "cpu-fp32"),  # MoE, sinks
    ("lfm2-moe", "cpu-int4"),  # QMoE, the convolution
    ("llama3", "pruned"),
    ("llama3", "qdq"),
    ("llama3", "shared-embedding"),
    ("phi3.5", "cpu-fp32"),  # a choice of rotary tables
    ("phi3.5", "trt-rtx-fp16"),  # which the file leaves to its provider
    ("qwen3", "cuda-fp16"),  # norms inside the attention's node
    ("qwen3.5", "cpu-fp32"),  # linear attention, positions on three axes
]

# Of the logits. In the 4-bit and 8-bit forms, the runtime may round activations to 8 bits.
TOLERANCE = {"fp32": 2e-3, "fp16": 2e-2, "bf16": 5e-2, "int4": 5e-2, "int8": 5e-2}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(lambda name: families.source(name, tmp_path_factory.mktemp("source")))


def is_served_on_the_cpu(folder, form):
    """It has no bfloat16 kernels, and its attention takes neither norms nor two rotary tables."""
    if "concat" in (folder / "genai_config.json").read_text().lower():
        return False
    return (
        FORMS[form].precision != "bf16" and b"qk_norm" not in (folder / "model.onnx").read_bytes()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"), EVERY if os.environ.get("ORTGRAD_ALL_FAMILIES") else CUT_DOWN
)
def test_adapters_train_as_in_pytorch_and_are_served(name, form, source, tmp_path):
    from tests.families import checks

    tolerance = TOLERANCE[FORMS[form].precision]
    folder = families.built(name, form, source(name), tmp_path / "base")
    with watching() as nodes:
        made = trainer(folder, "causal_lm", optim.SGD(1.0), lora=LoRA(4))
    assert {"attention_gradient", "linear_cross_entropy"} <= functions_run(nodes)
    checks.randomize(made)
    adapted = checks.with_adapters(families.network(name, source(name)), made, tmp_path / "peft")

    expected = checks.loss_of(adapted).item()
    assert made.evaluate(checks.ROWS)["loss"] == pytest.approx(expected, rel=tolerance / 10)
    assert checks.gradient_error(made, adapted, tmp_path / "peft") < 2 * tolerance
    assert checks.greedy_shortfall(made, adapted) < 2 * tolerance

    made.export(tmp_path / "tuned")
    if is_served_on_the_cpu(folder, form):
        served = families.served_logits(tmp_path / "tuned", checks.IDS[0])
        expected = checks.logits_of(adapted, checks.IDS[:1])[0, -1].detach().numpy()
        assert checks.distance(served, expected) < tolerance


def test_the_cut_down_set_is_part_of_the_whole():
    assert set(CUT_DOWN) <= set(EVERY) and {form for _, form in EVERY} == set(FORMS)
