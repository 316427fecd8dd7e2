"""A large base is kept once, and in the type that it is stored in."""

import subprocess
import sys
from itertools import product

import numpy as np
import onnx
import pytest

import ortgrad
from gradient_builders import packed
from models.decoder import Decoder
from ortgrad.compiler import frozen_weights
from tests.graphs import normal, parse
from tests.oracle import ON_OLDEST_RUNTIME, assert_close
from tests.trainer.common import assert_same, trainer

KERNELS = pytest.mark.parametrize("kernels", ["native", "portable"])


@pytest.fixture
def as_if_large(monkeypatch):
    def switch_on():
        monkeypatch.setattr(frozen_weights, "WORTH_SHARING", 0)
        monkeypatch.setattr(packed, "MOST_UNPACKED", 1 << 15)

    return switch_on


def pack(levels, bits):
    """The last axis into bytes, lowest bits first."""
    each = 8 // bits
    levels = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % each)])
    shifted = levels.reshape(*levels.shape[:-1], -1, each) << bits * np.arange(each)
    return shifted.sum(-1).astype(np.uint8)


@KERNELS
@pytest.mark.parametrize(
    ("bits", "zero_points"),  # the runtime has no 8 bits with floats
    [*product([2, 4, 8], [None, "packed"]), (2, "float"), (4, "float")],
)
def test_a_packed_weight_has_its_closed_form_in_both_passes(
    kernels, bits, zero_points, as_if_large
):
    if ON_OLDEST_RUNTIME and bits != 4 and kernels == "portable":
        pytest.skip("this runtime's MatMulNBits has only 4 bits")
    as_if_large()
    rows, columns, block, random = 500, 150, 32, np.random.default_rng(0)  # the last block is short
    levels, zeros = (random.integers(2**bits, size=(rows, 5, n)) for n in (block, 1))
    scales = normal(rows, 5, 1).astype("f") / 2**bits
    stored = {"q": pack(levels, bits), "scales": scales.ravel()}
    if zero_points:
        stored["zeros"] = (
            pack(zeros[..., 0], bits) if zero_points == "packed" else zeros.astype("f")
        )
        stored["zeros"] = stored["zeros"].ravel()
    weight = (levels - (zeros if zero_points else 2 ** (bits - 1))) * scales
    weight = weight.reshape(rows, -1)[:, :columns]
    layout = f"K={columns}, N={rows}, bits={bits}, block_size={block}"
    model = parse(
        f"""g (float[B, {columns}] x) => (float[B, {rows}] y) {{
            y = com.microsoft.MatMulNBits<{layout}>(x, {", ".join(stored)})
        }}""",
        **stored,
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    x, seed = normal(3, columns).astype("f"), normal(3, rows, seed=1).astype("f")
    outputs, backward = ortgrad.Function(model, "x", kernels=kernels).vjp({"x": x})
    assert_close(outputs["y"], x @ weight.T, 1e-5)
    assert_close(backward({"y": seed})["x"], seed @ weight, 1e-5)
    assert backward.saved_bytes <= x.nbytes


@pytest.mark.slow
@KERNELS
@pytest.mark.skipif(ON_OLDEST_RUNTIME, reason="this runtime has no GatherBlockQuantized")
@pytest.mark.parametrize("recompute", [None, "auto"])
def test_a_decoder_trains_as_it_does_with_whole_copies(kernels, recompute, as_if_large, tmp_path):
    Decoder(2, 128, 384, 4, 2, 1100, 16).save(path := tmp_path / "model.onnx")
    ids = np.random.default_rng(0).integers(1100, size=(2, 9))
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "target": ids}

    def results(**options):
        lora = ortgrad.LoRA(2, 4, "all-linear")
        with trainer(path, "causal_lm", ortgrad.optim.SGD(1.0), lora=lora, **options) as made:
            made.step(batch)
            return {**made.gradients(batch), "loss": made.evaluate(batch)["loss"]}

    expected = results(kernels="portable")
    as_if_large()
    for name, found in results(kernels=kernels, recompute=recompute).items():
        assert_close(np.asarray(found), np.asarray(expected[name]), 1e-4, name)


@KERNELS
def test_a_half_precision_table_is_read_where_it_lies(kernels, as_if_large):
    as_if_large()
    table, w = normal(300, 64).astype(np.float16), normal(64, seed=1).astype("f")
    model = parse(
        """g (int64[N] ids) => (float[N, 300] y) {
            wide = Cast<to=1>(table)  rows = Gather(wide, ids)  h = Mul(rows, w)
            head = Transpose(wide)  y = MatMul(h, head)
        }""",
        table=table,
        w=w,
    )
    ids = np.array([3, 299, 3])
    with trainer(model, lambda y: y.sum(), train="w", kernels=kernels) as made:
        expected = table[ids].sum(0, float) * table.sum(0, float)
        assert_same(made.gradients({"ids": ids}), {"w": expected}, 1e-4)


PEAK = """
import sys, numpy as np, ortgrad
from ortgrad import Trainer
def kilobytes(key):
    return int(next(x for x in open("/proc/self/status") if x.startswith(key)).split()[1])
before, x = kilobytes("VmRSS"), np.ones((2, 2048), sys.argv[1])
with Trainer("model.onnx", "mse", lora=ortgrad.LoRA(2), threads=1, device="cpu") as trainer:
    trainer.step((x, x)), trainer.evaluate((x, x)), trainer.predict(x)
    trainer.save_checkpoint("state"), trainer.export("tuned.onnx")
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("kind", "layers"), [("float", 16), ("float16", 32), ("packed", 64)])
def test_a_whole_job_holds_the_weights_about_once(kind, layers, tmp_path):
    dtype = np.dtype("float16" if kind == "float16" else "float32")
    layer, weights = "MatMul(h{0}, w{0})", {"w": (normal(2048, 2048) / 50).astype(dtype)}
    if kind == "packed":
        layer = (
            "com.microsoft.MatMulNBits<K=2048, N=2048, bits=8, block_size=128>(h{0}, w{0}, s{0})"
        )
        levels = np.random.default_rng(0).integers(256, size=(2048, 16, 128), dtype=np.uint8)
        weights = {"w": levels, "s": np.full((2048, 16), 1e-4, "f")}
    body = " ".join(f"m{i} = {layer.format(i)}  h{i + 1} = Tanh(m{i})" for i in range(layers))
    shape = f"{'float16' if kind == 'float16' else 'float'}[N, 2048]"
    stored = {f"{name}{i}": w for i in range(layers) for name, w in weights.items()}
    model = parse(f"g ({shape} h0) => ({shape} h{layers}) {{ {body} }}", **stored)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")

    peak = subprocess.check_output([sys.executable, "-c", PEAK, dtype.name], cwd=tmp_path)
    assert int(peak) < 1.9 * (tmp_path / "weights").stat().st_size
