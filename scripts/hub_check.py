"""Compares `ortgrad evaluate` with Transformers on published models: python -m scripts.hub_check

Each model is a folder of the hub's own files, with an ONNX export beside them. The command gets
that folder and a data file, and no option. It downloads about 1 GB, so it is not part of CI.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.oracle import loading
from tests.oracle.networks import export_logits
from tests.oracle.samples import folders, json_lines

TOLERANCE = 1e-4


def photographs(root: Path) -> list[dict]:
    """Two of ImageNet's thousand classes, in pictures of several shapes."""
    records = []
    for label, pixels in zip(["palace", "daisy"], load_sample_images().images, strict=True):
        for part in pixels, pixels[:, 100:400], pixels[50:350]:
            records.append({"image": f"{len(records)}.png", "label": label})
            Image.fromarray(part).save(root / records[-1]["image"])
    return records


def entities(root: Path) -> list[dict]:
    sentences = {
        "Ada Lovelace wrote to Babbage from London .": "B-PER I-PER O O B-PER O B-LOC O",
        "The United Nations met in Zürich": "O B-ORG I-ORG O O B-LOC",
        "Washington hired a Portuguese engineer": "B-PER O O B-MISC O",
    }
    return [{"tokens": x.split(), "ner_tags": tags.split()} for x, tags in sentences.items()]


def reviews(root: Path) -> list[dict]:
    labels = {
        "A Warm, funny film.": "POSITIVE",
        "It isn't as bad as the café scene suggests, but it is long.": "NEGATIVE",
        "I expected to hate it.": "POSITIVE",
        "Dull": "NEGATIVE",
    }
    return [{"text": text, "label": label} for text, label in labels.items()]


MODELS = {
    "google/vit-base-patch16-224": (photographs, folders, loading.images),
    "dslim/bert-base-NER": (entities, json_lines, loading.tokens),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        reviews,
        json_lines,
        loading.texts,
    ),
}


def agrees(name: str, root: Path) -> bool:
    make, write, load = MODELS[name]
    patterns = ["*.json", "*.txt", "model.safetensors", "onnx/model.onnx"]
    published = Path(snapshot_download(name, allow_patterns=patterns))
    folder = shutil.copytree(published, root / "model", ignore=shutil.ignore_patterns("*.safet*"))
    data = write(records := make(root), root / "data")
    with torch.no_grad():
        network, _, loss = load(published, loading.columns_of(records, root))
        expected = loss().item()
    if not (folder / "onnx" / "model.onnx").exists():
        network.set_attn_implementation("eager")
        export_logits(network, folder)
    command = [sys.executable, "-m", "ortgrad", "evaluate", folder, "--data", data, "--json"]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    found = float("nan") if result.returncode else json.loads(result.stdout)["loss"]
    print(f"{name}: ortgrad {found:.6f}, Transformers {expected:.6f}", flush=True)
    return abs(found - expected) <= TOLERANCE * expected


def main() -> None:
    results = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as root:
            results.append(agrees(name, Path(root)))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
