"""Writing text token by token, with the KV cache. See docs/generation.md.

prompts ─ text.py ─ generator.py ─ decoder.py ─ graphs.py
                    (the loop)     (the cache)  (what is run)
"""

from ortgrad.generation.decoder import Decoder
from ortgrad.generation.generator import Generator
from ortgrad.generation.sampling import Sampling
from ortgrad.generation.text import Codec

__all__ = ["Codec", "Decoder", "Generator", "Sampling"]
