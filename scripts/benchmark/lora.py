"""LoRA on a language model, beside PEFT. The status is 1 if a goal is missed."""

import resource
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models import genai
from models.decoder import Decoder
from scripts.benchmark.engines import THREADS
from scripts.benchmark.figures import Figure, fastest, report
from scripts.benchmark.measure import elsewhere

RANK, TOKENS, STEPS = 8, 1024, 3
IDS = np.random.default_rng(0).integers(32_000, size=(1, TOKENS))
BATCH = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "target": IDS}
FOLDERS = Path(__file__).parents[2] / ".cache" / "models"


class Run(NamedTuple):
    build: float  # seconds, with the libraries imported
    first_loss: float
    step: float  # seconds, of the fastest after the first
    peak: float  # MB


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def by_peft(source: Path) -> Run:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(THREADS)
    start, ids = time.perf_counter(), torch.from_numpy(IDS)
    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], fused=True)

    def step() -> float:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return Run(time.perf_counter() - start, step(), *fastest(STEPS, step), peak_mb())


def by_ortgrad(folder: Path) -> Run:
    from ortgrad import LoRA, Trainer

    start, lora = time.perf_counter(), LoRA(RANK, targets="all-linear")
    trainer = Trainer(folder, "causal_lm", lora=lora, device="cpu", threads=THREADS)
    step = partial(trainer.step, BATCH)
    return Run(time.perf_counter() - start, step(), *fastest(STEPS, step), peak_mb())


def smollm2() -> Iterator[Figure]:
    """Adapters of rank 8 on all linear layers but the last, AdamW, and one row of 1,024 tokens."""
    source = genai.smollm2_source()
    peft = elsewhere(by_peft, source)
    for precision, most_memory in (("fp32", 0.6), ("int4", 0.5)):
        ours = elsewhere(
            by_ortgrad, genai.built(source, FOLDERS / f"smollm2-{precision}", precision)
        )
        if precision == "fp32":
            np.testing.assert_allclose(ours.first_loss, peft.first_loss, rtol=1e-4)
        what = f"{precision}: PEFT's step ({peft.step:.2f} s), over ours ({ours.step:.2f} s)"
        yield Figure(what, peft.step / ours.step, least=1.6)
        what = f"{precision}: peak memory ({ours.peak:.0f} MB), over PEFT's ({peft.peak:.0f} MB)"
        yield Figure(what, ours.peak / peft.peak, most=most_memory)
        yield Figure(f"{precision}: seconds to build the step", ours.build, most=8)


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
    raise SystemExit(report(__doc__, smollm2, tinyllama, llama))
