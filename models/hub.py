"""Files that others published on the Hugging Face hub, downloaded once and used untouched."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from models.zoo import MASK, token_ids

if TYPE_CHECKING:
    from torch import nn

MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
MINILM_PYTORCH = "sentence-transformers/all-MiniLM-L6-v2"


def minilm_path(file: str = "onnx/model.onnx") -> Path:
    """The export at opset 11, or another file, such as onnx/model_quantized.onnx."""
    cached = try_to_load_from_cache(MINILM_ONNX, file)
    return Path(cached if isinstance(cached, str) else hf_hub_download(MINILM_ONNX, file))


def minilm_module() -> "nn.Module":
    """The network that the file was exported from, which has no pooler."""
    from transformers import BertModel

    return BertModel.from_pretrained(MINILM_PYTORCH, add_pooling_layer=False).eval()


def minilm_inputs(
    batch: int = 2, length: int = 7, seed: int = 0, tokens: int = 30522
) -> dict[str, np.ndarray]:
    """Random token ids below `tokens`, in rows of unequal length."""
    rng = np.random.default_rng(seed)
    signature = token_ids(tokens), MASK, token_ids(2, "token_type_ids")
    return {i.name: i.sample(rng, batch=batch, length=length) for i in signature}
