"""Two jobs for `ortgrad train`. Their data is generated, and easy to learn from random weights."""

import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from examples.common import flags, plain_session
from examples.images import pixels
from models import hub
from models.architecture import Architecture
from models.zoo import images
from scripts.benchmark.workloads import WORKLOADS

SIDE = 32
RESNET = Architecture(
    "networks.resnet",
    (images(SIDE),),
    {"widths": (64, 128, 256, 512), "depth": 2, "classes": 1000},
    optimize=False,
)
RANDOM_MINILM = WORKLOADS["minilm"].architecture
TOPICS = {
    "animals": "horse rabbit tiger whale sparrow donkey".split(),
    "food": "bread cheese soup apple rice butter".split(),
    "music": "violin piano melody drum choir trumpet".split(),
    "weather": "rain storm snow fog thunder wind".split(),
}
FILLERS = "the a some and with about near or".split()
STRIPES = {"falling": (1, -1), "horizontal": (1, 0), "rising": (1, 1), "vertical": (0, 1)}


def train(*words):
    """What `ortgrad train` reports."""
    command = [sys.executable, "-m", "ortgrad", "train", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Status {done.returncode}: {done.stderr[-250:]}\n{done.stderr}")
    return json.loads(done.stdout)


@dataclass(frozen=True)
class Job:
    arguments: list
    held_out: dict[str, np.ndarray]  # the trained model's inputs
    labels: list[str]

    def train(self, out, device, precision, cuda_graph):
        chosen = flags(out=out, device=device, precision=precision, head="auto", threads=1)
        chosen += flags(
            schedule="linear", batch_size=32, checkpoint=out.with_suffix(".safetensors")
        )
        return train(*self.arguments, *chosen, *["--cuda-graph"] * cuda_graph)

    def accuracy(self, trained):
        """Of a trained file on the held-out data, in a plain session on the CPU."""
        session = plain_session(trained)
        classes = json.loads(session.get_modelmeta().custom_metadata_map["ortgrad.classes"])
        (logits,) = session.run(None, self.held_out)
        return np.mean(np.take(classes, logits.argmax(axis=1)) == self.labels)


def published_minilm():
    """The hub's model and tokenizer, if both have been downloaded."""
    names = "onnx/model.onnx", "tokenizer.json"
    files = [try_to_load_from_cache(hub.MINILM_ONNX, name) for name in names]
    return files if all(isinstance(file, str) for file in files) else None


def text_job(folder, model, tokenizer=None, rows=500, epochs=3):
    """Tell a text's topic. Without a tokenizer, each word is a token."""
    rng = np.random.default_rng(0)

    def write(name, count):
        labels, texts = np.resize(list(TOPICS), count).tolist(), []
        for label in labels:
            words = [*rng.choice(TOPICS[label], 3), *rng.choice(FILLERS, rng.geometric(0.5))]
            texts.append(" ".join(rng.permutation(words)))
        lines = (json.dumps({"text": x, "label": y}) for x, y in zip(texts, labels, strict=True))
        (folder / name).write_text("\n".join(lines))
        return texts, labels

    write("train.jsonl", rows)
    texts, labels = write("held-out.jsonl", rows // 5)
    tokenizer = tokenizer or _write_tokenizer(folder / "tokenizer.json")
    encoder = Tokenizer.from_file(str(tokenizer))
    encoder.enable_padding()
    encoded = [(x.ids, x.attention_mask, x.type_ids) for x in encoder.encode_batch(texts)]
    names = "input_ids", "attention_mask", "token_type_ids"
    held_out = dict(zip(names, np.array(encoded, np.int64).transpose(1, 0, 2), strict=True))
    settings = flags(data=folder / "train.jsonl", validation=folder / "held-out.jsonl")
    settings += flags(tokenizer=tokenizer, epochs=epochs, lr=2e-4, group="head.*:lr=3e-3")
    return Job([model, *settings], held_out, labels)


def _write_tokenizer(path):
    words = ["[PAD]", "[UNK]", *FILLERS, *(word for topic in TOPICS.values() for word in topic)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path))
    return path


def image_job(folder, model, rows=500, epochs=4):
    """Tell the direction of noisy stripes."""
    rng = np.random.default_rng(0)

    def write(name, count):
        labels = np.resize(list(STRIPES), count).tolist()
        paths = [folder / name / label / f"{row}.png" for row, label in enumerate(labels)]
        for path, label in zip(paths, labels, strict=True):
            across = np.tensordot(STRIPES[label], np.indices((SIDE, SIDE, 3))[:2], 1)
            wave = np.sin(rng.uniform(0.5, 1) * across + rng.uniform(0, 2 * np.pi))
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(rng.normal(128 + 60 * wave, 30).clip(0, 255))).save(path)
        return paths, labels

    write("train", rows)
    paths, labels = write("held-out", rows // 5)
    settings = flags(data=folder / "train", validation=folder / "held-out")
    settings += flags(image_mean="imagenet", batch_norm="update", epochs=epochs, lr=1e-3)
    return Job([model, *settings], {"x": np.stack([pixels(x, SIDE) for x in paths])}, labels)
