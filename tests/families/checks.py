"""Holding a trainer of adapters against the same model in PyTorch, with PEFT."""

import numpy as np
import torch
from peft import PeftModel
from safetensors.numpy import load_file

from models.families import SHORT_CONTEXT, VOCABULARY

# Longer than any window or short rotary table, and padded.
LENGTHS = SHORT_CONTEXT + 8, SHORT_CONTEXT + 3
IDS = np.random.default_rng(0).integers(3, VOCABULARY, (2, LENGTHS[0]))
MASK = np.arange(LENGTHS[0]) < np.array(LENGTHS)[:, None]
ROWS = [{"input_ids": row[:length].tolist()} for row, length in zip(IDS, LENGTHS, strict=True)]


def distance(found, expected):
    return np.linalg.norm(np.ravel(found) - np.ravel(expected)) / np.linalg.norm(expected)


def logits_of(network, ids, mask=None):
    mask = torch.tensor(np.ones_like(ids) if mask is None else mask, dtype=torch.int64)
    return network(input_ids=torch.tensor(ids), attention_mask=mask, use_cache=False).logits


def loss_of(network):
    labels = torch.tensor(np.where(MASK, IDS, -100))
    return torch.nn.functional.cross_entropy(
        logits_of(network, IDS, MASK)[:, :-1].mT, labels[:, 1:]
    )


def randomize(trainer):
    """New adapters change nothing, and half of their gradients are zero."""
    size = trainer.parameters.vector.size
    trainer.parameters = np.random.default_rng(1).normal(0, 0.05, size).astype(np.float32)


def with_adapters(network, trainer, folder):
    trainer.export_adapter(folder, "peft")
    return PeftModel.from_pretrained(network, folder, is_trainable=True).eval()


def gradient_error(trainer, adapted, folder):
    """The relative error of the gradient, by a step of SGD at a rate of 1, which is taken back.

    PEFT may hold an adapter in other parts than ours. So both gradients are projected, on ours
    itself and on random directions, which an export carries over to PEFT's weights.
    """

    def exported(vector):
        trainer.parameters = vector
        trainer.export_adapter(folder, "peft")
        return load_file(folder / "adapter_model.safetensors")

    loss_of(adapted).backward()
    expected = {
        name.replace(".default", ""): weight.grad.numpy()
        for name, weight in adapted.named_parameters()
        if weight.grad is not None
    }
    start = trainer.parameters.vector
    trainer.fit(ROWS, 1, len(ROWS))
    found = start - trainer.parameters.vector
    size = np.linalg.norm(found)
    directions = np.random.default_rng(2).normal(size=(4, found.size)).astype(np.float32)
    errors = []
    for direction in found / size, *directions:
        theirs = exported(direction)
        assert theirs.keys() == expected.keys()
        errors.append(found @ direction - sum(np.vdot(expected[n], theirs[n]) for n in theirs))
    trainer.parameters = start
    return max(abs(errors[0]), np.sqrt(np.mean(np.square(errors[1:])))) / size


def greedy_shortfall(trainer, adapted, steps=4):
    """By how much PyTorch prefers another token to a generated one, at most, in units of the
    logits' deviation. Rounding may decide a close call."""
    prompts = [" ".join(map(str, row["input_ids"])) for row in ROWS]
    shortfalls = []
    for row, text in zip(ROWS, trainer.generate(prompts, max_new_tokens=steps), strict=True):
        new = [int(word) for word in text.split()]
        assert len(new) == steps
        ids = np.array([row["input_ids"] + new[:-1]])
        logits = logits_of(adapted, ids)[0, -steps:].detach().numpy()
        shortfalls += [*(logits.max(1) - logits[range(steps), new]) / logits.std()]
    return max(shortfalls)
