"""Each kind of job as its library loads a folder, prepares records and computes the loss.

Nothing here knows which settings were drawn, so an export is read as the original is.
"""

from collections.abc import Callable
from typing import NamedTuple

import sentence_transformers as st
import soundfile
import soxr
import torch
import transformers as tf
from PIL import Image
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer.losses import (
    CosineSimilarityLoss,
    MultipleNegativesRankingLoss,
)
from transformers.models.auto.image_processing_auto import AutoImageProcessor

IGNORED = -100
_PADDED = {"padding": True, "truncation": True, "return_tensors": "pt"}


class Loaded(NamedTuple):
    network: tf.PreTrainedModel
    batch: dict[str, torch.Tensor]
    loss: Callable[[], torch.Tensor]


def columns_of(records, root):
    """What the functions below take. `root` is where the records' files are."""
    columns = {key: [record[key] for record in records] for key in records[0]}
    for key in columns.keys() & {"image", "mask", "audio"}:
        columns[key] = [root / name for name in columns[key]]
    return columns


def _network(auto, folder):
    # An export's new head has no PyTorch weights. ONNX Runtime computes it.
    return auto.from_pretrained(folder, ignore_mismatched_sizes=True)


def _loaded(network, batch):
    return Loaded(network, dict(batch), lambda: network(**batch).loss)


def _classes(network, names):
    return [network.config.label2id[name] for name in names]


def texts(folder, columns):
    network = _network(tf.AutoModelForSequenceClassification, folder)
    *inputs, labels = columns.values()
    if network.config.problem_type == "multi_label_classification":
        classes = range(network.config.num_labels)
        labels = [[float(i in _classes(network, names)) for i in classes] for names in labels]
    elif network.config.problem_type != "regression":
        labels = _classes(network, labels)
    batch = tf.AutoTokenizer.from_pretrained(folder)(*inputs, **_PADDED)
    return _loaded(network, {**batch, "labels": torch.tensor(labels)})


def tokens(folder, columns):
    network = _network(tf.AutoModelForTokenClassification, folder)
    tokenizer, rows = tf.AutoTokenizer.from_pretrained(folder), []
    for words, tags in zip(*columns.values(), strict=True):
        row = tokenizer(words, is_split_into_words=True, truncation=True)
        tags, owners = _classes(network, tags), row.word_ids()
        row["labels"] = [
            IGNORED if word in (None, before) else tags[word]
            for before, word in zip([None, *owners], owners, strict=False)
        ]
        rows.append(row)
    return _loaded(network, tf.DataCollatorForTokenClassification(tokenizer)(rows))


def chats(folder, columns):
    network = _network(tf.AutoModelForCausalLM, folder)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder, padding_side="right")  # as for training
    batch = tokenizer.apply_chat_template(
        columns["messages"], return_assistant_tokens_mask=True, **_PADDED
    )
    counts = batch.pop("assistant_masks").bool()
    batch["labels"] = batch["input_ids"].where(counts, IGNORED)
    last = batch["input_ids"][counts & ~counts.roll(-1, 1)]
    stops = torch.tensor(network.generation_config.eos_token_id)
    assert torch.isin(last, stops).all(), "generation would not stop where an answer ends"
    return _loaded(network, batch)


def _with_decoder_inputs(network, batch):
    """What the network makes of its labels."""
    given = {}
    with network.get_decoder().register_forward_pre_hook(
        lambda _, arguments, keywords: given.update(keywords), with_kwargs=True
    ):
        network(**batch)
    return _loaded(network, {**batch, "decoder_input_ids": given["input_ids"]})


def translation(folder, columns):
    network = _network(tf.AutoModelForSeq2SeqLM, folder)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    prefix = getattr(network.config, "prefix", None) or ""
    rows = [
        tokenizer(prefix + source, text_target=target, truncation=True)
        for source, target in zip(*columns.values(), strict=True)
    ]
    return _with_decoder_inputs(network, tf.DataCollatorForSeq2Seq(tokenizer)(rows))


def _sound(extractor, paths):
    """Each recording is prepared alone, as it is served, and then padded."""
    rate = extractor.sampling_rate
    recordings = (soundfile.read(path, dtype="float32") for path in paths)
    sounds = [soxr.resample(sound, own, rate) for sound, own in recordings]
    name = extractor.model_input_names[0]
    rows = [{name: extractor(sound, sampling_rate=rate)[name][0]} for sound in sounds]
    return extractor.pad(rows, return_tensors="pt")


def sounds(folder, columns):
    network = _network(tf.AutoModelForAudioClassification, folder)
    batch = _sound(tf.AutoFeatureExtractor.from_pretrained(folder), columns["audio"])
    return _loaded(network, {**batch, "labels": torch.tensor(_classes(network, columns["label"]))})


def _speech(folder, columns):
    processor = tf.AutoProcessor.from_pretrained(folder)
    batch = _sound(processor.feature_extractor, columns["audio"])
    text = processor.tokenizer(columns["text"], return_attention_mask=True, **_PADDED)
    return {**batch, "labels": text["input_ids"].where(text["attention_mask"].bool(), IGNORED)}


def whisper(folder, columns):
    network = _network(tf.AutoModelForSpeechSeq2Seq, folder)
    batch = _speech(folder, columns)
    batch["labels"] = batch["labels"][:, 1:].contiguous()  # the network puts the first back
    return _with_decoder_inputs(network, batch)


def ctc(folder, columns):
    return _loaded(_network(tf.AutoModelForCTC, folder), _speech(folder, columns))


def _pixels(folder, *columns):
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    return processor(*([Image.open(path) for path in x] for x in columns), return_tensors="pt")


def images(folder, columns):
    network = _network(tf.AutoModelForImageClassification, folder)
    labels = torch.tensor(_classes(network, columns["label"]))
    return _loaded(network, {**_pixels(folder, columns["image"]), "labels": labels})


def segmentation(folder, columns):
    network = _network(tf.AutoModelForSemanticSegmentation, folder)
    return _loaded(network, _pixels(folder, columns["image"], columns["mask"]))


def embeddings(folder, columns):
    """The batch is each example's texts in turn, all padded alike."""
    model = st.SentenceTransformer(str(folder), device="cpu").eval()
    scores = columns.pop("score", None)
    default = model.prompts.get(model.default_prompt_name, "")
    roles = [None, None] if scores else ["query"] + ["document"] * (len(columns) - 1)
    prompts = [model.prompts.get(role) or default for role in roles]
    rows = zip(*columns.values(), strict=True)
    batch = model.preprocess([a + b for row in rows for a, b in zip(prompts, row, strict=True)])

    def loss():
        vectors = model(dict(batch))["sentence_embedding"].unflatten(0, (-1, len(columns)))
        kind = CosineSimilarityLoss if scores else MultipleNegativesRankingLoss
        labels = scores and torch.tensor(scores)
        return kind(model).compute_loss_from_embeddings(list(vectors.unbind(1)), labels)

    labels = {"labels": torch.tensor(scores).repeat_interleave(2)} if scores else {}
    return Loaded(model.transformers_model, _tensors(batch) | labels, loss)


def reranker(folder, columns):
    model = st.CrossEncoder(str(folder), device="cpu").eval()
    *inputs, labels = columns.values()
    labels, prompt = torch.tensor(labels), model.prompts.get(model.default_prompt_name)
    batch = model.preprocess(list(zip(*inputs, strict=True)), prompt=prompt)
    return Loaded(
        model.transformers_model,
        _tensors(batch) | {"labels": labels},
        lambda: BinaryCrossEntropyLoss(model)(inputs, labels, prompt),
    )


def _tensors(batch):
    return {name: x for name, x in batch.items() if torch.is_tensor(x)}
