"""Whole networks: where the nodes of a step lie, and whether written files work as they are."""

from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from safetensors.numpy import load_file

import ortgrad
from ortgrad import sessions
from ortgrad.cli import main
from tests.cuda.exports import NETWORKS, classified_batch, path_of
from tests.cuda.observe import CUDA, placement
from tests.trainer.common import embedding, stateful

ELABORATE = ortgrad.optim.AdamW(schedule=ortgrad.optim.Schedule("cosine", 2, 9), clip_norm=1.0)


def assert_on_the_device(*arguments, **options):
    """Returns every graph that such a trainer loads: those of the update too."""
    with mock.patch.object(sessions, "Session", wraps=sessions.Session) as loading:
        ortgrad.Trainer(*arguments, device="cuda", threads=1, **options).close()
    assert loading.call_count >= 3  # the gradients, the check and the update
    for call in loading.call_args_list:
        placed = placement(call.args[0], optimize=call.kwargs.get("optimize", True))
        assert not placed.copies, placed
        assert not placed.cpu.keys() & {"MatMul", "Gemm", "Conv", "ConvTranspose"}, placed
    return [call.args[0] for call in loading.call_args_list]


def cast_types(models):
    casts = (node for model in models for node in model.graph if node.op_type == "Cast")
    return {node.attributes["to"].value for node in casts}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", NETWORKS)
def test_no_step_has_a_copy(name, precision):
    models = assert_on_the_device(path_of(name), precision=precision)
    assert (ir.DataType.FLOAT16 in cast_types(models)) == (precision == "fp16")


def test_accumulation_and_the_moving_average_stay_on_the_device(tmp_path):
    options = {"accumulate": 3, "ema": 0.9, "precision": "fp16"}
    assert_on_the_device(stateful(), "cross_entropy", ELABORATE, **options)
    written = ortgrad.convert(stateful(), tmp_path, optimizer=ELABORATE, device="cuda", **options)
    assert not placement(ir.load(written.step)).copies


@pytest.mark.parametrize("name", ["resnet_training-torchscript", "gpt2-dynamo"])
def test_bfloat16_goes_only_where_it_has_kernels(name):
    assert ir.DataType.BFLOAT16 in cast_types(assert_on_the_device(path_of(name), precision="bf16"))


@pytest.mark.parametrize(
    "optimizer", ["sgd", "adam", "rmsprop", "adagrad", "adafactor", "lion", ELABORATE]
)
def test_optimizers_and_embeddings_stay_on_the_device(optimizer):
    assert_on_the_device(embedding(), "mse", optimizer)


@pytest.mark.parametrize(
    "loss", ["soft_cross_entropy", "bce_with_logits", "mse", "l1", "huber", "kl_div"]
)
def test_losses_dropout_and_batch_norm_stay_on_the_device(loss):
    assert_on_the_device(stateful(), loss, accumulate=2)


def test_fine_tuning_stays_on_the_device():
    options = {"lora": ortgrad.LoRA(2), "recompute": "auto", "precision": "fp16"}
    assert_on_the_device(path_of("llama-dynamo"), "causal_lm", **options)


def stock_session(path):
    session = ort.InferenceSession(path, providers=[CUDA])
    assert CUDA in session.get_providers()
    return session


@pytest.mark.parametrize("name", ["bert-dynamo", "vit-dynamo"])
def test_a_gradient_file_runs_in_a_stock_session(name, tmp_path):
    """There SkipLayerNormFusion is on, which loses LayerNormalization's statistics."""
    out = str(tmp_path / "gradient.onnx")
    assert main(["grad", path_of(name), "--ones", "--device", "cuda", "-o", out]) == 0
    results = stock_session(out).run(None, NETWORKS[name][0].inputs())
    assert len(results) == len(onnx.load(out).graph.output) > 30


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_converted_step_runs_in_a_stock_session(precision, tmp_path):
    name, flags = "bert-torchscript", ["--device", "cuda", "--precision", precision]
    assert main(["convert", path_of(name), *flags, "-o", str(tmp_path)]) == 0
    placed = placement(ir.load(tmp_path / "step.onnx"))
    assert not placed.copies, placed

    state = load_file(tmp_path / "state.safetensors")
    following = [f"{key}.next" for key in state]
    results = stock_session(tmp_path / "step.onnx").run(following, classified_batch(name) | state)
    assert list(map(np.shape, results)) == list(map(np.shape, state.values()))
