"""Language models in the folders of onnxruntime-genai's builder, and text from those."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm2_source() -> Path:
    """The published folder, which Transformers loads."""
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def built(source: Path, folder: Path, precision: str) -> Path:
    """`folder`, which is made from a Transformers model if it is not there. "fp32" or "int4"."""
    if not (folder / "genai_config.json").exists():
        with tempfile.TemporaryDirectory() as cache:
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
            options = ["-i", source, "-o", folder, "-p", precision, "-e", "cpu", "-c", cache]
            options += ["--extra_options", "hf_token=false"]
            done = subprocess.run([*builder, *options], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"onnxruntime-genai's builder failed:\n{done.stderr[-2000:]}")
    return folder


def answers(folder: Path, questions: Sequence[str], most_tokens: int = 16) -> list[str]:
    """What onnxruntime-genai replies to each, greedily. ortgrad plays no part."""
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    tokenizer, replies = genai.Tokenizer(model), []
    for question in questions:
        chat = json.dumps([{"role": "user", "content": question}])
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
        settings = genai.GeneratorParams(model)
        settings.set_search_options(do_sample=False, max_length=len(prompt) + most_tokens)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        replies.append(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))
    return replies
