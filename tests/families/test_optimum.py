"""A decoder in each of Optimum's files, and in the types to which transformers.js converts them."""

import numpy as np
import onnx
import pytest

from models import families
from ortgrad import LoRA, optim
from tests.compiler.native import functions_run, watching
from tests.trainer.common import plain_session, trainer

pytestmark = pytest.mark.slow


def q4(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    (quantizer := MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=True)).process()
    onnx.save(quantizer.model.model, path)


def fp16(path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)


def int8(path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(path, path, extra_options={"EnableSubgraph": True, "MatMulConstBOnly": True})


def bnb4(path):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    (quantizer := MatMulBnb4Quantizer(onnx.load(path), MatMulBnb4Quantizer.NF4, 64)).process()
    onnx.save(quantizer.model.model, path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    from models.optimum import export_decoder

    folder = families.source("qwen3", tmp_path_factory.mktemp("source"))
    export_decoder(families.network("qwen3", folder), folder / "onnx")
    return folder


def served_logits(path, ids):
    session = plain_session(path)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    feed |= {"position_ids": np.arange(ids.shape[1])[None], "use_cache_branch": np.array([False])}
    for x in session.get_inputs():
        if x.name.startswith("past"):
            feed[x.name] = np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32)
    return session.run(["logits"], {x.name: feed[x.name] for x in session.get_inputs()})[0]


@pytest.mark.parametrize(
    ("file", "conversions", "tolerance"),
    [
        ("decoder_model", [], 1e-3),
        ("decoder_with_past_model", [q4, fp16], 1e-2),
        ("decoder_model_merged", [], 1e-3),
        # These round the weights, so PyTorch's gradients are those of another model.
        ("decoder_with_past_model", [bnb4], None),
        ("decoder_model_merged", [int8], None),
    ],
    ids=lambda x: "+".join(f.__name__ for f in x) if isinstance(x, list) else None,
)
def test_adapters_train_as_in_pytorch_and_are_served(
    file, conversions, tolerance, source, tmp_path
):
    from tests.families import checks

    (folder := tmp_path / "model").mkdir()
    families.write_tokenizer(folder)
    (path := folder / "onnx" / f"{file}.onnx").parent.mkdir()
    path.write_bytes((source / "onnx" / path.name).read_bytes())
    for convert in conversions:
        convert(path)
    with watching() as nodes:
        made = trainer(folder, "causal_lm", optim.SGD(1.0), lora=LoRA(4, targets="all-linear"))
    assert "attention_gradient" in functions_run(nodes)
    assert "linear_cross_entropy" in functions_run(nodes) or int8 in conversions  # it rounds inputs
    checks.randomize(made)
    adapted = checks.with_adapters(families.network("qwen3", source), made, tmp_path / "peft")
    if tolerance:
        assert checks.gradient_error(made, adapted, tmp_path / "peft") < tolerance
        assert checks.greedy_shortfall(made, adapted) < 2 * tolerance
    else:
        first = made.evaluate(checks.ROWS)["loss"]
        assert first == pytest.approx(checks.loss_of(adapted).item(), rel=0.02)
        made.fit(checks.ROWS, 3, len(checks.ROWS))
        assert made.evaluate(checks.ROWS)["loss"] < first - 0.1

    made.export(tmp_path / "tuned")
    served = served_logits(tmp_path / "tuned" / "onnx" / path.name, checks.IDS[:1])
    assert checks.distance(served, made.predict(checks.ROWS[:1])["logits"]) < (tolerance or 1e-3)
