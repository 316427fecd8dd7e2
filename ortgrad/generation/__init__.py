"""Writing text token by token, with the KV cache. See docs/generation.md.

A `Codec` makes tokens of prompts, and text of tokens. A `Generator` is the loop that chooses them.
A `Decoder` runs the model's `Graphs` for it, and keeps the caches.
"""

from ortgrad.generation.decoder import Decoder
from ortgrad.generation.generator import Generator
from ortgrad.generation.sampling import Sampling
from ortgrad.generation.text import Codec

__all__ = ["Codec", "Decoder", "Generator", "Sampling"]
