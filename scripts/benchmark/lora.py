"""LoRA on a language model, beside PEFT in each precision. The status is 1 if a goal is missed."""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from models import genai
from models.decoder import Decoder
from scripts.benchmark.engines import THREADS
from scripts.benchmark.figures import Figure, digits, fastest, report, table
from scripts.benchmark.machine import caption, describe_machine
from scripts.benchmark.measure import elsewhere, process

RANK, TOKENS, ROUNDS = 8, 1024, 5
IDS = np.random.default_rng(0).integers(32_000, size=(1, TOKENS))
BATCH = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "target": IDS}
FOLDERS = Path(__file__).parents[2] / ".cache" / "models"


@dataclass(frozen=True)
class Engine:
    """With a peer, the goals: how many times as fast, and what share of the peer's memory."""

    weights: str  # "peft" for the published folder, or a precision of onnxruntime-genai's builder
    precision: str
    peer: str | None = None
    least_speed: float = 0.0
    most_memory: float = 0.5


ENGINES = {
    "peft": Engine("peft", "fp32"),
    "fp32": Engine("fp32", "fp32", "peft", 1.6, most_memory=0.6),
    "int4": Engine("int4", "fp32", "peft", 1.6),
    "peft-bf16": Engine("peft", "bf16"),
    "bf16": Engine("fp32", "bf16", "peft-bf16", 2.0),
    "int4-bf16": Engine("int4", "bf16", "peft-bf16", 2.0),
    "int4-int8": Engine("int4", "int8", "peft-bf16", 2.6),
}

PARSER = argparse.ArgumentParser()
PARSER.add_argument(
    "--engines",
    nargs="+",
    choices=ENGINES,
    help="for smollm2. By default all, but PEFT in bf16 only with bf16 instructions",
)

Step = Callable[[], float]
_step: Step  # that of this process


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def by_peft(source: Path, precision: str) -> tuple[Step, float]:
    """In bf16 that is the type of the base. PEFT keeps the adapters in float32."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(THREADS)
    start, ids = time.perf_counter(), torch.from_numpy(IDS)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    base = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], fused=True)

    def step() -> float:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, time.perf_counter() - start


def by_ortgrad(folder: Path, precision: str) -> tuple[Step, float]:
    from ortgrad import LoRA, Trainer, optim

    start, lora = time.perf_counter(), LoRA(RANK, targets="all-linear")
    options = {"precision": precision, "device": "cpu", "threads": THREADS}
    trainer = Trainer(folder, "causal_lm", optim.AdamW(), lora=lora, **options)
    return partial(trainer.step, BATCH), time.perf_counter() - start


def begin(engine: Engine, folder: Path) -> tuple[float, float]:
    """The seconds to build the step, with the libraries imported, and the first loss."""
    global _step
    build = by_peft if engine.weights == "peft" else by_ortgrad
    _step, seconds = build(folder, engine.precision)
    return seconds, _step()


def take_step() -> float:
    return _step()


def folder_of(weights: str) -> Path:
    source = genai.smollm2_source()
    return (
        source
        if weights == "peft"
        else genai.built(source, FOLDERS / f"smollm2-{weights}", weights)
    )


def smollm2() -> Iterator[Figure]:
    """Adapters of rank 8 on all linear layers but the last, AdamW, and one row of 1,024 tokens."""
    machine = describe_machine(THREADS)
    usual = [name for name in ENGINES if name != "peft-bf16" or machine["has_bf16"]]
    engines = {name: ENGINES[name] for name in PARSER.parse_args().engines or usual}
    folders = {name: folder_of(engine.weights) for name, engine in engines.items()}
    with ExitStack() as stack:
        calls = {name: stack.enter_context(process()) for name in engines}
        started = {name: call(begin, engines[name], folders[name]) for name, call in calls.items()}
        times = fastest(ROUNDS, *(partial(call, take_step) for call in calls.values()))
        peaks = {name: call(peak_mb) for name, call in calls.items()}
    seconds = dict(zip(engines, times, strict=True))
    columns = {
        "Engine": list(engines),
        "Step, s": [digits(x, 3) for x in times],
        "Peak, GB": [digits(x / 1e3, 3) for x in peaks.values()],
        "First loss": [f"{loss:.3f}" for _, loss in started.values()],
    }
    print(caption(machine), table(columns), "", sep="\n", flush=True)
    if {"peft", "fp32"} <= started.keys():
        np.testing.assert_allclose(started["fp32"][1], started["peft"][1], rtol=1e-4)
    for name, engine in engines.items():
        if exact := started.get(engine.weights):  # the same weights in float32
            np.testing.assert_allclose(started[name][1], exact[1], rtol=2e-2)
        if (peer := engine.peer) and peer in engines:
            speed, memory = seconds[peer] / seconds[name], peaks[name] / peaks[peer]
            yield Figure(f"{name}: speed over {peer}", speed, least=engine.least_speed)
            yield Figure(f"{name}: peak memory over {peer}", memory, most=engine.most_memory)
        if peer:
            yield Figure(f"{name}: seconds to build the step", started[name][0], most=8)


def whole_job(folder: Path) -> float:
    from ortgrad import LoRA, Trainer

    options = {"lora": LoRA(RANK, targets="all-linear"), "threads": THREADS}
    with Trainer(folder / "model.onnx", "causal_lm", device="cpu", **options) as trainer:
        assert np.isfinite([trainer.step(BATCH), trainer.evaluate(BATCH)["loss"]]).all()
        trainer.save_checkpoint(folder / "checkpoint.safetensors")
        trainer.export(folder / "tuned.onnx")
    return peak_mb()


def _billion(name: str, decoder: Decoder) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        elsewhere(decoder.save, Path(folder, "model.onnx"))
        peak = elsewhere(whole_job, Path(folder))
    yield Figure(f"GB to train, evaluate, save and export {name} in 4 bits", peak / 1e3, most=4)


def tinyllama() -> Iterator[Figure]:
    return _billion("1.03 billion parameters", Decoder(22, 2048, 5632, 32, 4, 32_000))


def llama() -> Iterator[Figure]:
    return _billion("1.24 billion parameters", Decoder())


if __name__ == "__main__":
    raise SystemExit(report(__doc__, smollm2, tinyllama, llama, parser=PARSER))
