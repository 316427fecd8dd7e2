"""Fine-tune the published MiniLM file as a text classifier, from JSON Lines.

The model is Xenova/all-MiniLM-L6-v2, untouched. The task is to tell from a docstring's first line
which package of Python's standard library it is from (text by the Python Software Foundation and
contributors). No PyTorch is needed.

Run it from the repository's root: python -m examples.text [--quantized]
"""

import ast
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from examples.common import (
    Rows,
    accuracies,
    embedded,
    flags,
    options,
    ortgrad,
    read_json_lines,
    token_inputs,
    write_json_lines,
)
from models import hub

PACKAGES = "asyncio", "email", "importlib", "logging", "unittest"


def summaries(package: str) -> Iterator[tuple[str, str]]:
    """The name of each function and class, with the first line of its docstring."""
    root = Path(sysconfig.get_path("stdlib"), package)
    for path in sorted(root.glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            defines = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            if defines and (text := ast.get_docstring(node)):
                yield node.name, text.splitlines()[0]


def write_docstrings(folder: Path) -> tuple[Path, Path]:
    """No text appears twice. Functions of one name have similar texts, so they share a split."""
    rows = {text: (name, package) for package in PACKAGES for name, text in summaries(package)}
    train, held_out = [], []
    for text, (name, package) in rows.items():
        (held_out if is_held_out(name) else train).append({"text": text, "label": package})
    return (
        write_json_lines(folder / "docstrings.jsonl", train),
        write_json_lines(folder / "docstrings.held-out.jsonl", held_out),
    )


def is_held_out(name: str) -> bool:
    return zlib.crc32(name.encode()) % 4 == 0


def read_lines(path: Path) -> Rows:
    return [(row["text"], str(row["label"])) for row in read_json_lines(path)]


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, 'JSON Lines files, with "text" and a name as "label"')
    parser.add_argument("--quantized", action="store_true", help="LoRA over the 8-bit file")
    parser.add_argument("--max-length", type=int, default=24, help="in tokens")
    given, others = parser.parse_known_args(arguments)
    given.folder.mkdir(parents=True, exist_ok=True)
    train, held_out = given.data or write_docstrings(given.folder)

    if given.quantized:
        model, method = hub.minilm_path("onnx/model_quantized.onnx"), flags(lora=8, lr=3e-3)
        trained = given.folder / "minilm.quantized.trained.onnx"
    else:
        model, method = hub.minilm_path(), flags(lr=2e-4, group="head.*:lr=3e-3")
        trained = given.folder / "minilm.trained.onnx"
    vocabulary = hub.minilm_path("tokenizer.json")
    settings = flags(data=train, tokenizer=vocabulary, max_length=given.max_length, head="auto")
    settings += flags(schedule="linear", epochs=2, batch_size=16, out=trained)
    ortgrad("train", model, *method, *settings, *others)

    tokenizer = Tokenizer.from_file(str(vocabulary))
    tokenizer.enable_truncation(given.max_length)
    tokenizer.enable_padding()

    def logits(session: onnxruntime.InferenceSession, texts: list[str]) -> np.ndarray:
        return session.run(None, token_inputs(tokenizer.encode_batch(texts)))[0]

    def embeddings(session: onnxruntime.InferenceSession, texts: list[str]) -> np.ndarray:
        return embedded(session, token_inputs(tokenizer.encode_batch(texts)))

    return accuracies(model, trained, embeddings, logits, read_lines(train), read_lines(held_out))


if __name__ == "__main__":
    main()
