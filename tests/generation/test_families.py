"""What onnxruntime-genai's builder writes: each step's logits against PyTorch's."""

from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch

from models import families
from ortgrad import Sampling, TextGenerator
from ortgrad.generation import compiling, decoder, graphs
from ortgrad.generation.constraints import Constraints

pytestmark = pytest.mark.slow

# Some end within the window and within LongRoPE's short table, some cross it, one starts beyond.
LENGTHS = 1, 3, 3, families.SHORT_CONTEXT - 4, families.SHORT_CONTEXT + 2


@pytest.mark.parametrize(
    ("name", "form", "tolerance", "fused"),
    [
        ("gemma2", "cpu-fp32", 1e-4, True),  # windowed caches
        ("mistral", "cpu-fp32", 1e-4, False),
        ("qwen3", "cuda-fp16", 1e-2, True),  # norms within the attention
        ("qwen3.5", "cpu-fp32", 1e-4, True),  # states, and positions on three axes
        ("phi3.5", "cpu-fp32", 1e-4, True),
        ("llama3", "pruned", 5e-2, True),
    ],
)
def test_rows_of_different_lengths_share_their_steps(name, form, tolerance, fused, tmp_path):
    source = families.source(name, tmp_path / "source")
    folder, network = (
        families.built(name, form, source, tmp_path / "m"),
        families.network(name, source),
    )
    rng, seen, sizes = np.random.default_rng(0), {}, defaultdict(int)
    prompts = [rng.integers(3, families.VOCABULARY, length).tolist() for length in LENGTHS]
    advance, view = decoder.Batch.advance, graphs.cached_view

    def ending_early(_, logits, tokens, new, sampling):
        seen[tuple(tokens)] = logits.copy()
        ends = new == 3 and len(tokens) < 7
        return np.where((np.arange(len(logits)) == 2) == ends, logits, -np.inf)

    def counting(batch, tokens):
        sizes[len(tokens)] += 1
        return advance(batch, tokens)

    with (
        mock.patch.object(Constraints, "applied", ending_early),
        mock.patch.object(decoder.Batch, "advance", counting),
        mock.patch.object(decoder, "_ROOM", 2),
        mock.patch.object(compiling, "are_large", return_value=True),
        mock.patch.object(graphs, "cached_view", lambda *x, **_: view(*x, fused=fused)),
    ):
        generation = TextGenerator(folder, threads=1, device="cpu")._generation
        found = generation.generator(generation.codec())(
            prompts, Sampling(9, temperature=2), seed=0
        )
    assert [len(tokens) for tokens in found] == [4, 4, 4, 9, 9]
    assert max(sizes) >= 4 and min(sizes) <= 2
    assert bool(generation._decoder.in_place) == fused
    with torch.no_grad():
        for tokens, logits in seen.items():
            wanted = network(torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy()
            assert np.linalg.norm(logits - wanted) < tolerance * np.linalg.norm(wanted)
