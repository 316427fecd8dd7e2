"""The last layer on the stand-ins: what a step holds, and our declarations of cuBLAS.

tests/compiler/test_cuda_last_layer.py checks its values.
"""

import numpy as np
import pytest

import ortgrad
from gradient_builders.core import DataType
from gradient_builders.patterns import last_layer
from models.zoo import TOKENS
from ortgrad.runtime import frozen
from tests.compiler.native import functions_run, watching
from tests.cuda.exports import NETWORKS, path_of
from tests.cuda.observe import trace
from tests.runtime.graphs import parse

NATIVE = {"device": "cuda", "kernels": "native"}
LORA = {"all weights": None, "LoRA": ortgrad.LoRA(4)}


def language_model(classes, size=16, is_tied=False):
    head = "head = Transpose(table)" if is_tied else ""
    weights = {"table": np.zeros((classes, size), np.float32), "w": np.eye(size, dtype=np.float32)}
    weights |= {} if is_tied else {"head": np.ones((size, classes), np.float32)}
    text = f"""(int64[N, T] input_ids) => (float[N, T, {classes}] logits) {{
        embedded = Gather(table, input_ids)  mixed = MatMul(embedded, w)  hidden = Tanh(mixed)
        {head}  logits = MatMul(hidden, head) }}"""
    return parse(text, **weights)


def tokens(*shape):
    return dict.fromkeys(["input_ids", "target"], np.zeros(shape, np.int64))


@pytest.mark.parametrize("lora", LORA.values(), ids=LORA)
@pytest.mark.parametrize("name", ["llama-dynamo", "gpt2-torchscript"])
def test_a_decoder_s_bf16_step_computes_no_logits(name, lora, monkeypatch):
    monkeypatch.setattr(last_layer, "_MANY_CLASSES", TOKENS)
    inputs = NETWORKS[name][0].inputs(3, 9)
    with watching() as nodes:
        made = ortgrad.Trainer(path_of(name), "causal_lm", precision="bf16", lora=lora, **NATIVE)
        made.step({**inputs, "target": inputs["input_ids"]})
    assert "linear_cross_entropy" in functions_run(nodes)
    shapes = [y.spec.shape or () for node in nodes for y in node.outputs]
    assert not [s for s in shapes if len(s) > 1 and s[-1] == TOKENS and not isinstance(s[-2], int)]


@pytest.mark.parametrize("lora", [None, ortgrad.LoRA(4, targets="head")], ids=LORA)
def test_a_step_of_2_to_the_31_logits_allocates_a_fraction_of_their_size(lora):
    made = ortgrad.Trainer(
        language_model(2**18), "causal_lm", precision="bf16", lora=lora, **NATIVE
    )
    with made, trace() as seen:
        made.step(tokens(4, 2048))
    assert sum(seen.allocate) < 2**31  # and each of them would take two bytes
    assert [call.name for call in seen.of("launch")].count("cross_entropy") == 16


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_step_with_an_odd_vocabulary_is_replayed(is_tied, precision):
    model = language_model(1777, is_tied=is_tied)
    made = ortgrad.Trainer(model, "causal_lm", precision=precision, cuda_graph=True, **NATIVE)
    for _ in range(3):
        with trace() as seen:
            made.step(tokens(2, 700))
    assert len(seen.replay) == 1 and not seen.of("launch", "library_call")
    assert made.evaluate(tokens(2, 9)).keys() >= {"loss", "accuracy"}


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_frozen_weight_is_cast_once(is_tied, monkeypatch):
    """The kernel reads an input of the session, which lies on the device in half precision."""
    fed, lift = [], frozen.lift

    def watched(graph, only):
        lifted = lift(graph, only)
        inputs = (x for node in graph if node.domain for x in node.inputs)
        fed.extend(lifted[x.name] for x in inputs if x.name in lifted)
        return lifted

    monkeypatch.setattr(frozen, "lift", watched)
    model, options = language_model(2048, is_tied=is_tied), {"train": "w", "precision": "bf16"}
    ortgrad.Trainer(model, "causal_lm", **options, **NATIVE).close()
    assert [(w.tensor.size, w.dtype) for w in fed] == [(2048 * 16, DataType.BFLOAT16)]
