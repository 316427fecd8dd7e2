"""Fine-tune distilbert/distilgpt2 with LoRA, and repeat the run in PyTorch to compare the losses.

The text is from Python's language reference (by the Python Software Foundation and contributors),
as `pydoc` ships it. Training needs only the .onnx file: PyTorch exports it, and is the reference.

Run it from the repository's root: python -m examples.language_model
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from torch import nn

import ortgrad
from examples.common import plain_session
from models import hub

LORA = ortgrad.LoRA(rank=8, alpha=16, targets="*.c_attn")
RATE = 2e-3
BATCH_SIZE, LENGTH = 4, 32


class Result(NamedTuple):
    perplexity_before: float
    perplexity_after: float
    losses: np.ndarray
    pytorch_losses: np.ndarray


def reference_prose() -> str:
    """Each paragraph once, since topics overlap, and without the indented code and grammar."""
    paragraphs = (x for _, topic in sorted(topics.items()) for x in topic.split("\n\n"))
    prose = (" ".join(x.split()) for x in paragraphs if x[:1].isalpha() and x.endswith("."))
    return "\n".join(dict.fromkeys(prose))


def split(text: str) -> list[np.ndarray]:
    """Shuffled batches of token ids: from the text's first four fifths, and from the rest."""
    tokenizer = Tokenizer.from_file(hf_hub_download(hub.DISTILGPT2, "tokenizer.json"))
    ids, rng = np.array(tokenizer.encode(text).ids, np.int64), np.random.default_rng(0)
    parts = np.split(ids, [len(ids) * 4 // 5])
    if len(parts[1]) < (size := BATCH_SIZE * LENGTH):
        raise SystemExit(f"The text has {len(ids)} tokens, and needs at least {5 * size}.")
    rows = (part[: len(part) // size * size].reshape(-1, LENGTH) for part in parts)
    return [rng.permutation(part).reshape(-1, BATCH_SIZE, LENGTH) for part in rows]


def perplexity(model: Path, batches: np.ndarray) -> float:
    session = plain_session(model)
    logits = (torch.from_numpy(session.run(None, {"input_ids": ids})[0]) for ids in batches)
    return float(np.exp(np.mean(list(map(next_token_loss, logits, torch.from_numpy(batches))))))


def next_token_loss(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def train_in_pytorch(start: Mapping[str, np.ndarray], batches: np.ndarray) -> np.ndarray:
    """PyTorch's losses for the same run, from the same initial adapters."""
    network = hub.distilgpt2_module().requires_grad_(False)
    adapters = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
    for name, layer in network.named_modules():
        if name.endswith(".c_attn"):
            a, b = adapters[f"{name}.lora_A"], adapters[f"{name}.lora_B"]
            layer.register_forward_hook(lambda _, x, y, a=a, b=b: y + x[0] @ a @ b * LORA.scale)
    optimizer, losses = torch.optim.AdamW(adapters.values(), lr=RATE), []
    for ids in torch.from_numpy(batches):
        loss = next_token_loss(network(ids), ids)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def main(arguments: Sequence[str] | None = None) -> Result:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("out"), help="where files are written")
    parser.add_argument("--text", type=Path, help="your own text, whose last fifth is held out")
    parser.add_argument("--steps", type=int, default=30, help="batches to train on")
    parser.add_argument("--held-out", type=int, default=8, help="batches to evaluate on")
    parser.add_argument("--threads", type=int, help="ortgrad's threads; by default, one per core")
    given = parser.parse_args(arguments)
    train, held_out = split(given.text.read_text("utf-8") if given.text else reference_prose())
    train, held_out = train[np.arange(given.steps) % len(train)], held_out[: given.held_out]

    model, trained = given.folder / "distilgpt2.onnx", given.folder / "distilgpt2.trained.onnx"
    if not model.exists():
        hub.export_distilgpt2(model)
    optimizer = ortgrad.optim.AdamW(lr=RATE)
    with ortgrad.Trainer(
        model, "causal_lm", optimizer, lora=LORA, threads=given.threads
    ) as trainer:
        start = dict(trainer.parameters)
        losses = np.array([trainer.step({"input_ids": ids, "target": ids}) for ids in train])
        trainer.export(trained)  # with the adapters merged into the weights
        trainer.export_adapter(given.folder / "distilgpt2.adapter.safetensors")

    before, after = perplexity(model, held_out), perplexity(trained, held_out)
    print(f"Held-out perplexity: {before:.1f} before, {after:.1f} after")

    expected = train_in_pytorch(start, train)
    print("step  ortgrad  PyTorch")
    for step, (ours, theirs) in enumerate(zip(losses, expected, strict=True), start=1):
        print(f"{step:4} {ours:8.4f} {theirs:8.4f}")
    print(f"Largest relative difference: {np.abs(losses / expected - 1).max():.1e}")
    return Result(before, after, losses, expected)


if __name__ == "__main__":
    main()
