"""Seeded texts, images and recordings, and the files that hold records of them."""

import json
import random
import shutil
import string

import datasets
import numpy as np
import pandas as pd
import soundfile
from PIL import Image

LETTERS = string.ascii_letters + "é"
_WORDS = "The a cat Dog sees café Paris ran and of Ada BIG is no".split()


class Draw(random.Random):
    """Draws settings and samples. Files go into `folder`, and records name them from there."""

    def __init__(self, seed, folder):
        super().__init__(seed)
        self.folder = folder
        self._arrays = np.random.default_rng(self.getrandbits(32))

    def flag(self):
        return self.random() < 0.5

    def side(self):
        return self.choice(["left", "right"])

    def shuffled(self, items):
        """In any order but the sorted one, which is what a reader would guess."""
        order = self.sample(list(items), len(items))
        return self.shuffled(items) if order == sorted(items) else order

    def ids(self, tokens):
        return {token: i for i, token in enumerate(self.shuffled(tokens))}

    def labels(self, names):
        ids = self.ids(names)
        return {"label2id": ids, "id2label": dict(enumerate(ids))}

    def channels(self):
        return [round(self.uniform(0.2, 0.7), 3) for _ in range(3)]

    def words(self):
        return self.choices(_WORDS, k=self.randint(2, 6))

    def text(self):
        return " ".join(self.words())

    def size(self):
        return self.randint(30, 50), self.randint(30, 50)

    def image(self, size=None, levels=None):
        """Colours, or a mask of `levels`."""
        size, rng = size or self.size(), self._arrays
        pixels = rng.choice(levels, size) if levels else rng.integers(256, size=(*size, 3))
        name = self._name(".png")
        Image.fromarray(pixels.astype(np.uint8)).save(self.folder / name)
        return name

    def recording(self):
        rate, name = self.choice([8000, 16000, 22050]), self._name(".wav")
        sound = self._arrays.normal(0.05, 0.1, int(rate * self.uniform(0.5, 0.95)))
        soundfile.write(self.folder / name, sound, rate)
        return name

    def _name(self, suffix):
        return f"{len(list(self.folder.glob(f'*{suffix}'))):03}{suffix}"


def json_lines(records, path):
    path = path.with_suffix(".jsonl")
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def csv(records, path):
    pd.DataFrame(records).to_csv(path := path.with_suffix(".csv"), index=False)
    return path


def parquet(records, path):
    pd.DataFrame(records).to_parquet(path := path.with_suffix(".parquet"))
    return path


def hugging_face(records, path):
    return datasets.Dataset.from_list(records)


def folders(records, path):
    """One for each class, or `images` and `masks`. The records are put in the files' order."""
    records.sort(key=lambda record: (record.get("label"), record["image"]))
    for record in records:
        places = {"image": "images", "mask": "masks"} if "mask" in record else {}
        for key, place in (places or {"image": record["label"]}).items():
            (path / place).mkdir(parents=True, exist_ok=True)
            shutil.copy(path.parent / record[key], path / place / record["image"])
    return path
