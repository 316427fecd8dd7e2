"""Both passes of one mixture of experts, beside the faster of Transformers' two implementations."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from scripts.benchmark.engines import THREADS
from scripts.benchmark.figures import Figure, digits, fastest, report, table
from scripts.benchmark.lora import peak_mb
from scripts.benchmark.machine import caption, describe_machine
from scripts.benchmark.measure import elsewhere, process

EXPERTS, TOP_K, TOKENS, BLOCK, ROUNDS = 32, 4, 512, 32, 5
PEERS = ("eager", "grouped_mm")

PARSER = argparse.ArgumentParser()
PARSER.add_argument("--hidden", type=int, default=1024, help="the width of a token")
PARSER.add_argument("--inner", type=int, default=512, help="the width of an expert")

Passes = Callable[[], float]  # gives the norm of the input's gradient
_passes: Passes  # those of this process


def save(folder: Path, hidden: int, inner: int) -> None:
    """The same layer for PyTorch, as a MoE and as a QMoE. Its weights lie on the 4-bit grid."""
    import onnx

    rng, scale = np.random.default_rng(0), np.float32(2**-7)
    router = rng.standard_normal((hidden, EXPERTS), np.float32) / np.float32(hidden**0.5)
    stored = {"fp32": {"router": router}, "int4": {"router": router}}
    for name, size in (("up", (2 * inner, hidden)), ("down", (hidden, inner))):
        codes = rng.integers(1, 16, (EXPERTS, *size), np.uint8)
        stored["fp32"][name] = (codes - np.float32(8)) * scale
        stored["int4"][name] = codes[..., ::2] | codes[..., 1::2] << 4
        stored["int4"][f"{name}_scales"] = np.full_like(codes[..., ::BLOCK], scale, np.float32)
    np.savez(folder / "weights.npz", **stored["fp32"])  # type: ignore[arg-type]
    np.save(folder / "tokens.npy", rng.standard_normal((2, TOKENS, hidden), np.float32))
    how = f'k={TOP_K}, activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1'
    nodes = {
        "fp32": f'MoE<{how}>(x, logits, up, "", down)',
        "int4": f'QMoE<{how}, block_size={BLOCK}>(x, logits, up, up_scales, "", down, down_scales)',
    }
    for kind, node in nodes.items():
        model = onnx.parser.parse_model(
            f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
            layer (float[tokens, {hidden}] x) => (float[tokens, {hidden}] y) {{
                logits = MatMul(x, router)
                y = com.microsoft.{node}
            }}"""
        )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(x, name) for name, x in stored[kind].items()
        )
        onnx.save(model, folder / f"{kind}.onnx", save_as_external_data=True, location=kind)


def by_transformers(folder: Path, implementation: str, trains: bool, threads: int) -> Passes:
    import torch
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    torch.set_num_threads(threads)
    router, up, down = map(torch.from_numpy, np.load(folder / "weights.npz").values())
    config = qwen.Qwen3MoeConfig(
        hidden_size=down.shape[1],
        moe_intermediate_size=down.shape[2],
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        norm_topk_prob=True,
    )
    config._experts_implementation = implementation
    layer = qwen.Qwen3MoeSparseMoeBlock(config).requires_grad_(trains)
    layer.gate.weight.data, layer.experts.down_proj.data = router.T.contiguous(), down
    layer.experts.gate_up_proj.data = torch.cat([up[:, ::2], up[:, 1::2]], 1)
    x, dy = torch.from_numpy(np.load(folder / "tokens.npy")).unsqueeze(1)
    wrt = [x.requires_grad_(), *(layer.parameters() if trains else ())]
    return lambda: float(torch.autograd.grad(layer(x), wrt, dy)[0].norm())


def by_ortgrad(folder: Path, kind: str, trains: bool, threads: int) -> Passes:
    from ortgrad import Function

    wrt = ["x", "router", "up", "down"] if trains else ["x"]
    function = Function(folder / f"{kind}.onnx", wrt, device="cpu", threads=threads)
    x, dy = np.load(folder / "tokens.npy")
    return lambda: float(np.linalg.norm(np.asarray(function.vjp({"x": x})[1]({"y": dy})["x"])))


def begin(folder: Path, engine: str, trains: bool) -> float:
    global _passes
    _passes = (by_transformers if engine in PEERS else by_ortgrad)(folder, engine, trains, THREADS)
    return _passes()


def run_passes() -> float:
    return _passes()


def _race(ours: list[str], trains: bool) -> Iterator[Figure]:
    sizes, engines = PARSER.parse_args(), [*PEERS, *ours]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        elsewhere(save, folder, sizes.hidden, sizes.inner)
        calls = {name: stack.enter_context(process()) for name in engines}
        norms = [call(begin, folder, name, trains) for name, call in calls.items()]
        times = fastest(ROUNDS, *(partial(call, run_passes) for call in calls.values()))
        peaks = [call(peak_mb) for call in calls.values()]
    np.testing.assert_allclose(norms, norms[0], rtol=1e-3)
    columns = {
        "Engine": engines,
        "Both passes, ms": [digits(x * 1e3, 3) for x in times],
        "Peak, MB": [digits(x, 3) for x in peaks],
    }
    print(caption(describe_machine(THREADS)), table(columns), "", sep="\n", flush=True)
    for name, seconds in zip(ours, times[len(PEERS) :], strict=True):
        yield Figure(
            f"{name}: speed over Transformers", min(times[: len(PEERS)]) / seconds, least=1
        )


def frozen() -> Iterator[Figure]:
    """Only the input's gradient, as under LoRA."""
    return _race(["fp32", "int4"], trains=False)


def trained() -> Iterator[Figure]:
    """The gradients of all weights too."""
    return _race(["fp32"], trains=True)


if __name__ == "__main__":
    raise SystemExit(report(__doc__, frozen, trained, parser=PARSER))
