"""Files that others published on the Hugging Face hub, downloaded once and used untouched.

Those that are published as PyTorch weights are exported here.
"""

import re
import shutil
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

from models.zoo import MASK, token_ids
from ortgrad.files import replacing

if TYPE_CHECKING:
    from torch import nn

MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
MINILM_PYTORCH = "sentence-transformers/all-MiniLM-L6-v2"
RESNET18 = "timm/resnet18.a1_in1k"
DISTILGPT2 = "distilbert/distilgpt2"
T5_SMALL = "google-t5/t5-small"
WHISPER_TINY = "Xenova/whisper-tiny"
WAV2VEC2 = "facebook/wav2vec2-base-960h"


def minilm_path(file: str = "onnx/model.onnx") -> Path:
    """The export at opset 11, or another file, such as onnx/model_quantized.onnx."""
    cached = try_to_load_from_cache(MINILM_ONNX, file)
    return Path(cached if isinstance(cached, str) else hf_hub_download(MINILM_ONNX, file))


def minilm_folder() -> Path:
    """As it is published, with the float file alone."""
    return Path(snapshot_download(MINILM_ONNX, allow_patterns=["*.json", "onnx/model.onnx"]))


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


def export_resnet18(path: Path) -> None:
    """`x` [batch, 3, height, width] to the `logits` of ImageNet's classes."""
    from safetensors.torch import load_file

    from models.networks import resnet

    network = resnet([64, 128, 256, 512], depth=2, classes=1000)
    weights = load_file(hf_hub_download(RESNET18, "model.safetensors"))
    network.load_state_dict({_resnet_name(name): value for name, value in weights.items()})
    example = np.zeros((2, 3, 64, 64), np.float32)
    _export(network.eval(), path, "x", example, {0: "batch", 2: "height", 3: "width"})


def _resnet_name(name: str) -> str:
    """Where `networks.resnet` keeps one of timm's tensors."""
    inner = {"conv1": "0.0", "bn1": "0.1", "conv2": "2.0", "bn2": "2.1", "fc": "21"}
    layer, _, tensor = name.rpartition(".")
    if not (found := re.fullmatch(r"layer(\d)\.(\d)\.(.*)", layer)):
        return f"{inner[layer]}.{tensor}"
    stage, block, part = found.groups()
    part = f"body.{inner[part]}" if part in inner else part.replace("downsample", "shortcut")
    return f"{4 * int(stage) + 2 * int(block) - 1}.{part}.{tensor}"


def distilgpt2_module() -> "nn.Module":
    """From the token ids of unpadded rows to logits."""
    import torch
    from transformers import GPT2LMHeadModel

    class Unpadded(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = GPT2LMHeadModel.from_pretrained(DISTILGPT2, use_cache=False)

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            # Without a mask, Transformers looks for packed rows in a way that does not export.
            return self.network(ids, attention_mask=torch.ones_like(ids)).logits

    return Unpadded().eval()


def export_distilgpt2(path: Path) -> None:
    """`input_ids` [batch, length] to `logits` [batch, length, 50257]."""
    example = np.zeros((2, 5), np.int64)
    _export(distilgpt2_module(), path, "input_ids", example, {0: "batch", 1: "length"})


def whisper_folder() -> Path:
    """As it is published, with the float encoder and merged decoder alone."""
    files = ["*.json", "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"]
    return Path(snapshot_download(WHISPER_TINY, allow_patterns=files))


def export_t5(folder: Path) -> None:
    from transformers import T5ForConditionalGeneration

    from models.optimum import export_seq2seq

    export_seq2seq(T5ForConditionalGeneration.from_pretrained(T5_SMALL), folder)
    shutil.copy(hf_hub_download(T5_SMALL, "tokenizer.json"), folder)


def export_wav2vec2(folder: Path) -> None:
    from transformers import Wav2Vec2ForCTC

    from models.optimum import export_ctc

    export_ctc(Wav2Vec2ForCTC.from_pretrained(WAV2VEC2), folder)
    for name in "preprocessor_config.json", "vocab.json":
        shutil.copy(hf_hub_download(WAV2VEC2, name), folder)


def _export(
    network: "nn.Module", path: Path, name: str, example: np.ndarray, axes: dict[int, str]
) -> None:
    import torch

    with replacing(path) as temporary, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (torch.from_numpy(example),),
            str(temporary),
            dynamo=False,
            input_names=[name],
            output_names=["logits"],
            dynamic_axes={name: axes},
            do_constant_folding=False,  # BatchNorm stays a layer, and a tied matrix stays one
        )
