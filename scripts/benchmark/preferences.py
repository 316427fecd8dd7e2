"""DPO on SmolLM2, beside TRL in the same precision. The status is 1 if a goal is missed."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from scripts.benchmark.engines import THREADS
from scripts.benchmark.figures import Figure, digits, report, table
from scripts.benchmark.lora import folder_of, peak_mb
from scripts.benchmark.machine import caption, describe_machine
from scripts.benchmark.measure import process

RANK, BATCH_SIZE, RATE = 8, 4, 2e-5

PARSER = argparse.ArgumentParser()
PARSER.add_argument("--batches", type=int, default=3, help="in an epoch")
PARSER.add_argument("--words", type=int, default=40, help="the median of a prompt or an answer")
PARSER.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
PARSER.add_argument("--recompute", action="store_true", help="activation checkpointing, for both")

Pairs = list[dict[str, Any]]
Epoch = Callable[[], list[float]]
"""Takes a step on each batch in order, and gives the losses."""
_epoch: Epoch  # that of this process


def pairs_of(count: int, words: int) -> Pairs:
    """Passages of Python's reference, sorted by length so that TRL has little to pad."""
    text, rng = iter(" ".join(topics.values()).split()), np.random.default_rng(0)
    lengths = np.ceil(words * rng.lognormal(0, 0.4, (count, 3))).astype(int).tolist()
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [
        {
            key: [{"role": role, "content": " ".join(next(text) for _ in range(length))}]
            for (key, role), length in zip(roles.items(), own, strict=True)
        }
        for own in sorted(lengths, key=lambda own: own[0] + max(own[1:]))
    ]


def by_ortgrad(folder: Path, pairs: Pairs, given: argparse.Namespace, adapter: Path) -> Epoch:
    from ortgrad import LoRA, Trainer
    from ortgrad.callbacks import Callback
    from ortgrad.optim import AdamW

    lora, losses = LoRA(RANK, targets="all-linear"), list[float]()
    options = {"precision": given.precision, "device": "cpu", "threads": THREADS}
    options["recompute"] = "auto" if given.recompute else None
    trainer = Trainer(folder, "dpo", AdamW(RATE, weight_decay=0), lora=lora, **options)
    trainer.export_adapter(adapter, "peft")

    class Losses(Callback):
        def on_step(self, trainer: Any, report: Any) -> None:
            losses.append(report.loss)

    def epoch() -> list[float]:
        losses.clear()
        trainer.fit(pairs, 1, BATCH_SIZE, shuffle=False, callbacks=[Losses()])
        return losses

    return epoch


def by_trl(
    source: Path, pairs: Pairs, given: argparse.Namespace, adapter: Path, precomputes: bool
) -> Epoch:
    """Its own collator and loss, in a bare loop with a fused optimizer."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig, load_peft_weights, set_peft_model_state_dict
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    torch.set_num_threads(THREADS)
    dtype = torch.bfloat16 if given.precision == "bf16" else torch.float32
    settings = {"use_cpu": True, "bf16": False}
    settings |= {"precompute_ref_log_probs": precomputes, "per_device_train_batch_size": BATCH_SIZE}
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(source, dtype=dtype),
        args=DPOConfig(adapter.parent / "trl", report_to="none", **settings),
        train_dataset=Dataset.from_list(pairs),
        processing_class=AutoTokenizer.from_pretrained(source),
        peft_config=LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"),
    )
    model, rows = trainer.model.train(), list(trainer.train_dataset)
    if given.recompute:  # which its own loop would do
        model.activation_checkpointing_enable()
    set_peft_model_state_dict(model, load_peft_weights(str(adapter)))  # the same random start
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0, fused=True)

    def step(start: int) -> float:
        loss = trainer.compute_loss(model, trainer.data_collator(rows[start : start + BATCH_SIZE]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return lambda: [step(start) for start in range(0, len(rows), BATCH_SIZE)]


def begin(build: Callable[..., Epoch], *arguments: object) -> None:
    global _epoch
    _epoch = build(*arguments)


def timed_epoch() -> tuple[float, list[float], float]:
    """Its seconds and its losses, and the process's peak memory so far."""
    start, losses = time.perf_counter(), _epoch()
    return time.perf_counter() - start, losses, peak_mb()


def smollm2() -> Iterator[Figure]:
    """Adapters of rank 8, and AdamW. For its later epoch TRL starts anew, and precomputes."""
    given = PARSER.parse_args()
    pairs, runs = pairs_of(given.batches * BATCH_SIZE, given.words), {}
    with ExitStack() as stack:
        job = pairs, given, Path(stack.enter_context(tempfile.TemporaryDirectory()), "A")
        ours = stack.enter_context(process())
        ours(begin, by_ortgrad, folder_of("fp32"), *job)
        for epoch, precomputes in ("first epoch", False), ("later epoch", True):
            runs["ortgrad", epoch] = ours(timed_epoch)
            with process() as theirs:
                theirs(begin, by_trl, folder_of("peft"), *job, precomputes)
                runs["TRL", epoch] = theirs(timed_epoch)
    columns = {
        "Engine": [", ".join(name) for name in runs],
        "Losses": [" ".join(f"{x:.4f}" for x in losses) for _, losses, _ in runs.values()],
        "Step, s": [digits(seconds / given.batches, 3) for seconds, _, _ in runs.values()],
        "Peak, GB": [digits(peak / 1e3, 3) for *_, peak in runs.values()],
    }
    print(caption(describe_machine(THREADS)), table(columns, 2), "", sep="\n", flush=True)
    if given.precision == "fp32":
        gaps = np.subtract(runs["ortgrad", "first epoch"][1], runs["TRL", "first epoch"][1])
        yield Figure("largest difference of the first losses", abs(gaps).max(), most=1e-3)
    for epoch in "first epoch", "later epoch":
        (seconds, _, peak), (their_seconds, _, their_peak) = (
            runs[engine, epoch] for engine in ("ortgrad", "TRL")
        )
        yield Figure(f"{epoch}: speed over TRL", their_seconds / seconds, least=2)
        yield Figure(f"{epoch}: peak memory over TRL", peak / their_peak, most=0.5)


if __name__ == "__main__":
    raise SystemExit(report(__doc__, smollm2, parser=PARSER))
