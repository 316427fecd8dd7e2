"""LoRA on a language model, beside PEFT. The status is 1 if a goal is missed."""

import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from models import genai
from models.decoder import Decoder
from scripts.benchmark.engines import THREADS
from scripts.benchmark.figures import Figure, fastest, report
from scripts.benchmark.measure import elsewhere, process

RANK, TOKENS, ROUNDS = 8, 1024, 5
MOST_MEMORY = {"fp32": 0.6, "int4": 0.5}  # over PEFT's
IDS = np.random.default_rng(0).integers(32_000, size=(1, TOKENS))
BATCH = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "target": IDS}
FOLDERS = Path(__file__).parents[2] / ".cache" / "models"


Step = Callable[[], float]
_step: Step  # that of this process


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def by_peft(source: Path) -> tuple[Step, float]:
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

    return step, time.perf_counter() - start


def by_ortgrad(folder: Path) -> tuple[Step, float]:
    from ortgrad import LoRA, Trainer

    start, lora = time.perf_counter(), LoRA(RANK, targets="all-linear")
    trainer = Trainer(folder, "causal_lm", lora=lora, device="cpu", threads=THREADS)
    return partial(trainer.step, BATCH), time.perf_counter() - start


def begin(engine: Callable[[Path], tuple[Step, float]], folder: Path) -> tuple[float, float]:
    """The seconds to build the step, with the libraries imported, and the first loss."""
    global _step
    _step, seconds = engine(folder)
    return seconds, _step()


def take_step() -> float:
    return _step()


def smollm2() -> Iterator[Figure]:
    """Adapters of rank 8 on all linear layers but the last, AdamW, and one row of 1,024 tokens."""
    source = genai.smollm2_source()
    engines = {"peft": (by_peft, source)}
    for precision in MOST_MEMORY:
        folder = genai.built(source, FOLDERS / f"smollm2-{precision}", precision)
        engines[precision] = by_ortgrad, folder
    with ExitStack() as stack:
        calls = {name: stack.enter_context(process()) for name in engines}
        started = {name: call(begin, *engines[name]) for name, call in calls.items()}
        times = fastest(ROUNDS, *(partial(call, take_step) for call in calls.values()))
        peaks = {name: call(peak_mb) for name, call in calls.items()}
    np.testing.assert_allclose(started["fp32"][1], started["peft"][1], rtol=1e-4)
    seconds = dict(zip(engines, times, strict=True))
    for name, most_memory in MOST_MEMORY.items():
        what = f"{name}: PEFT's step ({seconds['peft']:.2f} s), over ours ({seconds[name]:.2f} s)"
        yield Figure(what, seconds["peft"] / seconds[name], least=1.6)
        what = f"{name}: peak memory ({peaks[name]:.0f} MB), over PEFT's ({peaks['peft']:.0f} MB)"
        yield Figure(what, peaks[name] / peaks["peft"], most=most_memory)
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
    raise SystemExit(report(__doc__, smollm2, tinyllama, llama))
