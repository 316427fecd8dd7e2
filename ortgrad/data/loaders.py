"""Making a loader give the same batches on every rank and in a resumed run."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def samplers_of(loader: Any) -> list[Any]:
    """Its sampler and its batch sampler, and those that they wrap."""
    found: dict[int, Any] = {}
    waiting = [loader]
    while waiting:
        outer = waiting.pop()
        for name in ("sampler", "batch_sampler"):
            if (inner := getattr(outer, name, None)) is not None and id(inner) not in found:
                found[id(inner)] = inner
                waiting.append(inner)
    return list(found.values())


@contextmanager
def fixed_order(loader: Any, epoch: int, seed: int | None) -> Iterator[bool]:
    """Let the epoch and the seed decide the order. Yields whether that is known to work."""
    samplers = samplers_of(loader)
    parts: tuple[Any, ...] = (loader, *samplers, getattr(loader, "dataset", None))
    told = [part for part in parts if hasattr(part, "set_epoch")]
    for part in told:
        part.set_epoch(epoch)
    # Left alone, these would draw from PyTorch's global state, which no resumed run and no other
    # rank shares.
    torch = sys.modules.get("torch")
    seeded = []
    if torch is not None and seed is not None:
        seeded = [sampler for sampler in samplers if getattr(sampler, "generator", True) is None]
        for sampler in seeded:
            sampler.generator = torch.Generator().manual_seed(seed)
    unseeded = [part for part in samplers or [loader] if id(part) not in map(id, seeded)]
    try:
        yield bool(told) or all(map(_is_in_order, unseeded))
    finally:
        for sampler in seeded:
            sampler.generator = None


def _is_in_order(part: Any) -> bool:
    return isinstance(part, Sequence) or type(part).__name__ in (
        "BatchSampler",
        "SequentialSampler",
    )
