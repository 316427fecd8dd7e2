"""Given only a model's folder and data, ortgrad does what the model's own library does."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer.modules import Dense

import ortgrad
from ortgrad.data import Sampler
from tests.oracle import loading, saving
from tests.oracle.networks import WIDTH, serve
from tests.oracle.samples import Draw, csv, folders, hugging_face, json_lines, parquet

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("ORTGRAD_ORACLE_SEEDS", 2)))
NEXT_SEED = len(SEEDS)
ROWS = 6  # of each split, which is one batch
NESTED = json_lines, parquet, hugging_face
FLAT = csv, *NESTED
FILES = json_lines, csv, parquet
IMAGES = folders, *FILES


class Kind(NamedTuple):
    save: Callable
    load: Callable
    sources: Sequence[Callable]
    loss: str | None = None
    """Where a folder does not say."""


KINDS = {
    "text": Kind(saving.text, loading.texts, FLAT),
    "old_bert": Kind(saving.old_bert, loading.texts, FLAT),
    "pairs": Kind(saving.pairs, loading.texts, FLAT),
    "regression": Kind(saving.regression, loading.texts, FLAT),
    "multi_label": Kind(saving.multi_label, loading.texts, NESTED),
    "tokens": Kind(saving.tokens, loading.tokens, NESTED),
    "roberta_tokens": Kind(saving.roberta_tokens, loading.tokens, NESTED),
    "decoder_classifier": Kind(saving.decoder_classifier, loading.texts, FLAT),
    "chats": Kind(saving.chats, loading.chats, NESTED),
    "t5": Kind(saving.t5, loading.translation, FLAT),
    "nllb": Kind(saving.nllb, loading.translation, FLAT),
    "bart": Kind(saving.bart, loading.translation, FLAT),
    "mbart": Kind(partial(saving.mbart, "MBart"), loading.translation, FLAT),
    "mbart50": Kind(partial(saving.mbart, "MBart50"), loading.translation, FLAT),
    "sounds": Kind(saving.sounds, loading.sounds, FILES),
    "whisper": Kind(saving.whisper, loading.whisper, FILES),
    "ctc": Kind(partial(saving.ctc, "layer"), loading.ctc, FILES),
    "ctc_without_mask": Kind(partial(saving.ctc, "group"), loading.ctc, FILES),
    **{
        family.lower(): Kind(partial(saving.images, family), loading.images, IMAGES)
        for family in ("ViT", "DeiT", "CLIP", "ConvNext")
    },
    "old_vit": Kind(saving.old_vit, loading.images, IMAGES),
    "segmentation": Kind(saving.segmentation, loading.segmentation, IMAGES),
    **{
        name: Kind(partial(saving.embeddings, keys.split()), loading.embeddings, FLAT, loss)
        for name, keys, loss in [
            ("embeddings", "anchor positive", "multiple_negatives"),
            ("triplets", "anchor positive negative", "multiple_negatives"),
            ("similarity", "sentence1 sentence2 score", "cosine_similarity"),
        ]
    },
    "reranker": Kind(saving.reranker, loading.reranker, FLAT),
}


class Job:
    """A saved model, with records to train and to validate on."""

    def __init__(self, name, seed, root, relabel=None):
        self.kind, self.root, self.folder = KINDS[name], root, root / "model"
        self.folder.mkdir()
        record = self.kind.save(Draw(f"{name} {seed}", root), self.folder)
        sources = self.kind.sources
        write = sources[(list(KINDS).index(name) + seed) % len(sources)]
        self.records = {split: [record(n) for n in range(ROWS)] for split in ("train", "held")}
        for records in self.records.values() if relabel else ():
            for n, record in enumerate(records):
                record.pop("labels", None)
                if "tokens" in record:
                    record["ner_tags"] = [relabel[n % len(relabel)]] * len(record["tokens"])
                else:
                    record["label"] = relabel[n % len(relabel)]
        self.data = {split: write(rows, root / split) for split, rows in self.records.items()}

    def trainer(self, **options):
        if self.kind.loss:
            options.setdefault("loss", self.kind.loss)
        optimizer = ortgrad.optim.AdamW(0.01)
        return ortgrad.Trainer(self.folder, optimizer=optimizer, kernels="portable", **options)

    @torch.no_grad()
    def library(self, folder, split, *, served=False):
        """The library's batch and loss, from PyTorch's weights or from the ONNX files."""
        columns = loading.columns_of(self.records[split], self.root)
        network, batch, loss = self.kind.load(folder, columns)
        if served:
            serve(network, folder)
        return batch, loss().item()


def first_batch(trainer, data):
    arrays = next(iter(trainer._feeder.open(data).batches(Sampler(ROWS)))).arrays
    arrays.pop("texts", None)  # tells the loss how many rows an example has
    return arrays


def assert_same_batch(ours, theirs):
    theirs = {"target" if name == "labels" else name: x.numpy() for name, x in theirs.items()}
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        actual = ours[name]
        if name == "target" and actual.shape == (*expected.shape, 1):
            actual = actual[..., 0]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5, err_msg=f"batch: {name}")


def assert_same_loss(ours, theirs, what):
    assert ours == pytest.approx(theirs, rel=1e-4), f"loss: {what}"


def train(job, trainer, **options):
    """Returns the loss of the first batch, and that of the held-out data after training."""
    history = trainer.fit(job.data["train"], 3, ROWS, validation=job.data["held"], **options)
    assert history[-1].loss != pytest.approx(history[0].loss, rel=1e-3)
    trainer.export(job.root / "export")
    # The libraries load no folder without these. What they compute from them is replaced.
    shutil.copy(job.folder / "model.safetensors", job.root / "export")
    return history[0].loss, history[-1].validation["loss"]


def assert_served_as_trained(job, batch, loss):
    export = job.root / "export"
    their_batch, their_loss = job.library(export, "held", served=True)
    assert_same_batch(batch, their_batch)
    assert_same_loss(loss, their_loss, "the export in its library")
    evaluated = ortgrad.evaluate(export, job.data["held"], kernels="portable")
    assert_same_loss(loss, evaluated["loss"], "the export in ortgrad")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", KINDS)
def test_a_folder_trains_and_is_served_as_in_its_library(name, seed, tmp_path):
    job = Job(name, seed, tmp_path)
    batch, loss = job.library(job.folder, "train")
    with job.trainer() as trainer:
        assert_same_batch(first_batch(trainer, job.data["train"]), batch)
        first, last = train(job, trainer)
        assert_same_loss(first, loss, "the first batch")
        assert_served_as_trained(job, first_batch(trainer, job.data["held"]), last)


NEW_LABELS = ["up", "down", "left", "right"]
PIXELS = {"image_size": (20, 24), "image_mean": [0.1, 0.2, 0.3], "image_std": [0.9, 0.8, 0.7]}
CHANGES = [
    ("text", {"max_length": 6}),
    ("pairs", {"max_length": 12}),
    ("tokens", {"max_length": 7}),
    ("text", {"classes": saving.CLASSES}),
    ("t5", {"source_prefix": "to German: "}),
    ("embeddings", {"source_prefix": ["ask: ", "tell: "]}),
    ("embeddings", {"max_length": 22}),
    ("reranker", {"max_length": 12}),
    ("reranker", {"source_prefix": ["ask: ", ""]}),
    ("decoder_classifier", {"max_length": 6}),
    ("nllb", {"decoder_start": "</s>eng_Latn"}),
    ("mbart", {"decoder_start": "en_XX"}),
    ("mbart50", {"decoder_start": "</s>en_XX"}),
    ("clip", {"image_size": (20, 24), "image_crop": 0.8}),
    ("clip", {"image_crop": 0.6}),
    ("convnext", PIXELS),
    ("old_vit", {"image_mean": "imagenet", "image_crop": 0.8}),
    ("whisper", {"decoder_start": "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"}),
    ("ctc", {"sampling_rate": 10000}),
    ("vit", PIXELS),
    ("clip", PIXELS),
    ("convnext", {"image_size": 32}),
    ("deit", {"image_crop": None}),
    ("segmentation", PIXELS),
]


def assert_export_has_the_change(job, trainer, **options):
    _, loss = train(job, trainer, **options)
    batch = first_batch(trainer, job.data["held"])
    assert_served_as_trained(job, batch, loss)
    return batch


@pytest.mark.parametrize(
    ("name", "options"), CHANGES, ids=lambda x: "-".join(x) if type(x) is dict else x
)
def test_the_library_reads_the_users_options_from_the_export(name, options, tmp_path):
    job = Job(name, NEXT_SEED, tmp_path)
    with job.trainer() as trainer:
        batch = assert_export_has_the_change(job, trainer, **options)
    with pytest.raises(AssertionError, match="batch: "):  # so the options were followed
        assert_same_batch(batch, job.library(job.folder, "held")[0])


def test_the_library_reads_another_template_from_the_export(tmp_path):
    job = Job("chats", NEXT_SEED, tmp_path)
    (other,) = set(saving.TEMPLATES) - {(job.folder / "chat_template.jinja").read_text()}
    (path := tmp_path / "other.jinja").write_text(other)
    with job.trainer() as trainer:
        assert_export_has_the_change(job, trainer, chat_template=path)
    assert (tmp_path / "export" / "chat_template.jinja").read_text() == other


@pytest.mark.parametrize(
    "name", ["text", "regression", "multi_label", "decoder_classifier", "tokens", "vit", "sounds"]
)
def test_the_library_reads_a_new_heads_labels_from_the_export(name, tmp_path):
    job = Job(name, NEXT_SEED, tmp_path, relabel=NEW_LABELS)
    head = ortgrad.Head(len(NEW_LABELS), pooling="none" if name == "tokens" else "auto")
    with job.trainer(loss="cross_entropy", head=head) as trainer:
        assert_export_has_the_change(job, trainer)


@pytest.mark.parametrize("name", ["text", "embeddings"])
def test_the_library_reads_another_tokenizer_from_the_export(name, tmp_path):
    job = Job(name, NEXT_SEED, tmp_path)
    (other := tmp_path / "other").mkdir()
    saving.old_bert(Draw(NEXT_SEED, tmp_path), other)
    with job.trainer() as trainer:
        assert_export_has_the_change(job, trainer, tokenizer=other)


@pytest.mark.parametrize(
    "name", ["pairs", "regression", "tokens", "chats", "ctc", "clip", "segmentation", "triplets"]
)
def test_an_export_to_one_file_keeps_the_folders_settings(name, tmp_path):
    job = Job(name, NEXT_SEED, tmp_path)
    with job.trainer() as trainer:
        train(job, trainer)
        trainer.export(tmp_path / "alone.onnx")
    _, loss = job.library(tmp_path / "export", "held", served=True)
    shutil.rmtree(job.folder)
    evaluated = ortgrad.evaluate(tmp_path / "alone.onnx", job.data["held"], kernels="portable")
    assert_same_loss(evaluated["loss"], loss, "one file")


def test_the_library_reads_another_pooling_from_the_export(tmp_path):
    job = Job("embeddings", NEXT_SEED, tmp_path)
    with job.trainer(loss=ortgrad.losses.MultipleNegatives(pooling="mean")) as trainer:
        assert_export_has_the_change(job, trainer)


@pytest.mark.parametrize(
    ("after", "pooling"),
    [
        ([], {"pooling_mode": ("cls", "mean")}),
        ([], {"include_prompt": False}),
        ([Dense(WIDTH, 4)], {}),
    ],
    ids=["two_modes", "without_prompt", "dense"],
)
def test_an_embedding_that_ortgrad_cannot_compute_is_refused(after, pooling, tmp_path):
    saving.embeddings([], Draw(0, tmp_path), tmp_path, *after, **pooling)
    with pytest.raises(ortgrad.OrtgradError, match="pooled output"):
        ortgrad.Trainer(tmp_path, "multiple_negatives", kernels="portable")


ALTERATIONS = [
    ("text", "config.json", {"label2id": {name: i for i, name in enumerate(saving.CLASSES)}}),
    ("vit", "preprocessor_config.json", {"image_mean": [0.5, 0.5, 0.5]}),
    ("nllb", "tokenizer_config.json", {"tgt_lang": "eng_Latn"}),
    ("ctc", "config.json", {"pad_token_id": 199}),
    ("embeddings", "1_Pooling/config.json", {"pooling_mode": ["max", "mean"]}),
]


@pytest.mark.parametrize(("name", "file", "change"), ALTERATIONS, ids=[x[0] for x in ALTERATIONS])
def test_an_export_that_has_lost_a_setting_is_caught(name, file, change, tmp_path):
    job = Job(name, 0, tmp_path)
    with job.trainer() as trainer:
        _, loss = train(job, trainer)
        batch = first_batch(trainer, job.data["held"])
    path = tmp_path / "export" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(AssertionError, match=r"batch: |in its library"):
        assert_served_as_trained(job, batch, loss)


@pytest.mark.parametrize("name", ["text", "chats", "t5", "segmentation", "embeddings", "reranker"])
def test_an_export_that_has_the_old_weights_is_caught(name, tmp_path):
    job = Job(name, 0, tmp_path)
    with job.trainer() as trainer:
        _, loss = train(job, trainer)
        batch = first_batch(trainer, job.data["held"])
    for file in job.folder.glob("*.onnx"):
        shutil.copy(file, tmp_path / "export")
    with pytest.raises(AssertionError, match="in its library"):
        assert_served_as_trained(job, batch, loss)
