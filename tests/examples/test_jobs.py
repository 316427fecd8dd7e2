"""The examples' commands, on small networks, against the same runs in PyTorch.

PyTorch gets its batches from Transformers' own tokenizers and feature extractors.
"""

import copy
import json
import os

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn import functional as f

from examples import entities, pairs, segmentation, speech, t5, wav2vec2, whisper
from examples.common import flags, plain_session, read_json_lines, write_json_lines
from examples.images import pixels
from models import optimum
from models.pytorch import with_fresh_weights
from models.zoo import ARCHITECTURES
from ortgrad import Head, LoRA, optim
from tests.trainer.common import trainer

pytestmark = pytest.mark.slow

TEXTS = ["a bad cab", "dad", "bad bad dad a cab"]
PAD, START, END = 0, 1, 2
STEPS = 4
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example whose command cannot import PyTorch, and gives each step's loss."""
    (hiding := tmp_path / "hiding").mkdir()
    (hiding / "torch.py").write_text("raise ImportError('PyTorch is not needed')")
    monkeypatch.setenv("PYTHONPATH", str(hiding), prepend=os.pathsep)

    def run(example, data, lr, *others):
        settings = flags(folder=tmp_path, optimizer="sgd", lr=lr, schedule="constant", epochs=STEPS)
        settings += flags(batch_size=3, no_shuffle=True, threads=1, log=tmp_path / "log")
        example.main([*map(str, [*settings, "--data", data, data, *others])])
        return [x["loss"] for x in read_json_lines(tmp_path / "log") if x["event"] == "step"]

    return run


def assert_follows_pytorch(found, loss, weights, lr, clip_norm=np.inf):
    optimizer, expected = torch.optim.SGD(weights, lr), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (value := loss()).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip_norm)
        optimizer.step()
        expected.append(value.item())
    assert expected[-1] < 0.98 * expected[0]  # or equal losses would say little of the gradients
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def fresh(kind, **config):
    made = getattr(transformers, kind)
    return with_fresh_weights(lambda: made(made.config_class(**config)))


def write_lines(folder, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return write_json_lines(folder / "data.jsonl", rows)


def word_tokenizer(folder, template):
    words = "<pad> <s> </s> a bad cab dad ##s".split()
    tokenizer = Tokenizer(models.WordPiece({x: i for i, x in enumerate(words)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = [("<s>", START), ("</s>", END)]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    tokenizer.add_special_tokens(words[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def labels(tokenizer, texts):
    found = tokenizer(texts, padding=True, return_tensors="pt")
    return found.input_ids.masked_fill(found.attention_mask == 0, -100)


def recordings(folder, extractor, **options):
    waves = [np.random.default_rng(n).uniform(-0.5, 0.5, n).astype("f") for n in (2501, 977, 1890)]
    for number, wave in enumerate(waves):
        soundfile.write(folder / f"{number}.wav", wave, 16000, "FLOAT")
    write_lines(folder, audio=["0.wav", "1.wav", "2.wav"], text=TEXTS)
    extractor.save_pretrained(folder)
    return dict(extractor(waves, sampling_rate=16000, return_tensors="pt", **options))


def small_t5(folder):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    tokens = {"vocab_size": 53, "decoder_start_token_id": PAD, "eos_token_id": END}
    optimum.export_seq2seq(
        network := fresh("T5ForConditionalGeneration", **sizes, **tokens), folder
    )
    write_lines(folder, source=TEXTS[::-1], target=TEXTS)
    tokenizer = word_tokenizer(folder, "$A </s>")
    batch = tokenizer(TEXTS[::-1], padding=True, return_token_type_ids=False, return_tensors="pt")
    return network, {**batch, "labels": labels(tokenizer, TEXTS)}, t5, []


def small_whisper(folder):
    config = ARCHITECTURES["whisper"].config | {"max_source_positions": 50}
    del config["inputs"]
    network = fresh(**config)
    positions = network.model.encoder.embed_positions.weight.requires_grad_(False)
    positions.copy_(transformers.models.whisper.modeling_whisper.sinusoids(*positions.shape))
    optimum.export_seq2seq(network, folder)
    batch = recordings(folder, transformers.WhisperFeatureExtractor(8, chunk_length=1))
    targets = labels(word_tokenizer(folder, "<s> $A </s>"), TEXTS)[:, 1:].contiguous()
    return network, {**batch, "labels": targets}, whisper, ["--decoder-start", "<s>"]


def small_wav2vec2(folder, norm):
    """The base models normalise over time, and the large ones each frame, with a mask."""
    is_large = norm == "layer"
    tokens = ["a", "b", "c", "d", "|", "<unk>"]
    tokens.insert(len(tokens) if is_large else 0, "<pad>")  # a new vocabulary often ends with it
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    network = fresh(
        "Wav2Vec2ForCTC",
        vocab_size=len(tokens),
        pad_token_id=tokens.index("<pad>"),
        conv_dim=(8, 8, 8),
        conv_kernel=(30, 9, 4),
        conv_stride=(5, 4, 2),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm=norm,
        do_stable_layer_norm=is_large,
        ctc_loss_reduction="mean",
        **SIZES,
    )
    optimum.export_ctc(network, folder)
    extractor = transformers.Wav2Vec2FeatureExtractor()
    batch = recordings(folder, extractor, padding=True, return_attention_mask=True)
    if not is_large:
        del batch["attention_mask"]
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    return network, {**batch, "labels": labels(tokenizer, TEXTS)}


@pytest.fixture(scope="module", params=[small_t5, small_whisper])
def seq2seq(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, *request.param(folder)


def served_logits(folder, inputs, ids, *, merged):
    """Those of all but the last token in one pass, and of that one from the KV cache."""
    (states,) = plain_session(folder / "encoder_model.onnx").run(None, inputs)
    known = {
        "encoder_hidden_states": states,
        "encoder_attention_mask": inputs.get("attention_mask"),
    }
    logits = []
    for kind, tokens in ("", ids[:, :-1]), ("_with_past", ids[:, -1:]):
        file = "decoder_model_merged.onnx" if merged else f"decoder{kind}_model.onnx"
        session = plain_session(folder / file)
        known |= {"input_ids": tokens, "use_cache_branch": np.array([bool(kind)])}
        for x in session.get_inputs():
            if x.name not in known:
                known[x.name] = np.zeros((len(ids), x.shape[1], 0, x.shape[3]), "f")
        found = session.run(None, {x.name: known[x.name] for x in session.get_inputs()})
        names = (y.name.replace("present", "past_key_values") for y in session.get_outputs())
        known |= zip(names, found, strict=True)
        logits.append(known["logits"])
    return np.concatenate(logits, axis=1)


def assert_served(folder, inputs, ids, expected):
    for merged in True, False:
        found = served_logits(folder, inputs, ids, merged=merged)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def inputs_of(batch):
    inputs = {name: x.numpy() for name, x in batch.items() if name != "labels"}
    return {name: x.astype(np.int64) if "mask" in name else x for name, x in inputs.items()}


IDS = np.array([[1, 3, 4, 5], [1, 6, 6, 3], [1, 4, 3, 2]])


def test_an_encoder_and_a_decoder_train_as_in_pytorch(seq2seq, run, tmp_path):
    folder, network, batch, example, others = seq2seq
    network = copy.deepcopy(network).eval()
    losses = run(example, folder / "data.jsonl", 0.1, *flags(model=folder, clip_norm=2), *others)
    assert_follows_pytorch(losses, lambda: network(**batch).loss, network.parameters(), 0.1, 2)

    (trained,), inputs = tmp_path.glob("*.trained"), inputs_of(batch)
    assert {x.name for x in trained.glob("*.onnx")} == {x.name for x in folder.glob("*.onnx")}
    tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
    logits = network(**tensors, decoder_input_ids=torch.from_numpy(IDS)).logits.detach()
    assert_served(trained, inputs, IDS, logits)


def test_every_decoder_serves_what_lora_trained(seq2seq, tmp_path):
    folder, _, batch, *_ = seq2seq
    made = trainer(folder, optimizer=optim.SGD(0.5), lora=LoRA(2))
    first, *_, last = made.fit(folder / "data.jsonl", STEPS)
    assert last.loss < 0.98 * first.loss
    made.export(tmp_path)
    inputs = inputs_of(batch)
    assert_served(
        tmp_path, inputs, IDS, made.predict({**inputs, "decoder_input_ids": IDS})["logits"]
    )


@pytest.mark.parametrize("norm", ["group", "layer"])
def test_wav2vec2_trains_as_in_pytorch(norm, run, tmp_path):
    (folder := tmp_path / "model").mkdir()
    network, batch = small_wav2vec2(folder, norm)
    network.freeze_feature_encoder()
    losses = run(wav2vec2, folder / "data.jsonl", 0.05, "--model", folder)
    weights = network.parameters()
    assert_follows_pytorch(losses, lambda: network(**batch).loss, weights, 0.05, clip_norm=1)
    (logits,) = plain_session(tmp_path / "wav2vec2.trained/model.onnx").run(None, inputs_of(batch))
    np.testing.assert_allclose(logits, network(**batch).logits.detach(), atol=1e-4)


@pytest.fixture
def bert(tmp_path):
    network = fresh("BertModel", vocab_size=8, initializer_range=0.2, **SIZES)
    optimum.export_encoder(network, folder := tmp_path / "bert")
    return folder, network, word_tokenizer(folder, "<s> $A </s>")


def test_named_entities_train_as_in_pytorch(bert, run):
    folder, network, tokenizer = bert
    words = [["a", "cabs", "dad"], ["dads"], ["bad", "dad", "a", "cab"]]
    tags = [["O", "B-X", "I-X"], ["B-X"], ["B-X", "I-X", "O", "O"]]
    data = write_lines(folder, tokens=words, ner_tags=tags)
    losses = run(entities, data, 0.1, *flags(model=folder, validation=data, clip_norm=0))

    batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
    _ = -100
    target = torch.tensor([[_, 2, 0, _, 1, _], [_, 0, _, _, _, _], [_, 0, 1, 2, 2, _]])
    first = trainer(folder, head=Head(3, pooling="none")).parameters
    head = [torch.tensor(first[f"head.{x}"], requires_grad=True) for x in ("weight", "bias")]

    def loss():
        return f.cross_entropy((network(**batch)[0] @ head[0] + head[1]).mT, target)

    groups = [{"params": network.parameters()}, {"params": head, "lr": 3e-3}]
    assert_follows_pytorch(losses, loss, groups, 0.1)


def test_sentence_pairs_train_as_in_pytorch(bert, run):
    folder, network, tokenizer = bert
    positives = ["dads", "a cab", "bad cabs"]
    data = write_lines(folder, anchor=TEXTS, positive=positives)
    losses = run(pairs, data, 0.01, *flags(model=folder, clip_norm=2))

    def embedded(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return f.normalize((network(**batch)[0] * batch.attention_mask[..., None]).sum(1))

    def loss():
        return f.cross_entropy(20 * embedded(TEXTS) @ embedded(positives).T, torch.arange(3))

    assert_follows_pytorch(losses, loss, network.parameters(), 0.01, clip_norm=2)


def test_segmentation_trains_as_in_pytorch(run, tmp_path):
    data = segmentation.write_shapes(tmp_path / "shapes", 3, seed=0)
    losses = run(segmentation, data, 0.1, *flags(no_augmentation=True, validation=data))

    network, side = segmentation.network(3, segmentation.SIDE).module(), segmentation.SIDE
    x = torch.tensor(np.stack([pixels(path, side) for path in sorted(data.glob("images/*"))]))
    target = torch.tensor(np.int64([*map(Image.open, sorted(data.glob("masks/*")))]))

    def loss():
        logits, true, axes = network(x), f.one_hot(target).movedim(-1, 1), (0, 2, 3)
        dice = 2 * (logits.softmax(1) * true).sum(axes) / (logits.softmax(1) + true).sum(axes)
        return 1 - dice.mean() + f.cross_entropy(logits, target)

    assert_follows_pytorch(losses, loss, network.parameters(), 0.1)


def test_the_examples_measure_entities_and_words_as_defined():
    found, true = ["I-A", "I-A", "B-A", "I-B", "O"], ["B-A", "I-A", "B-A", "I-A", "O"]
    assert entities.f1([found], [true]) == 2 * 1 / (3 + 2)
    assert speech.edit_distance(list("kitten"), list("sitting")) == 3


@pytest.mark.parametrize(
    ("write", "key"),
    [
        (lambda folder: t5.write_dates(folder, 500), "target"),
        (lambda folder: entities.write_sentences(folder, 500), "tokens"),
    ],
)
def test_nothing_is_both_trained_on_and_held_out(write, key, tmp_path):
    train, held_out = ({str(row[key]) for row in read_json_lines(x)} for x in write(tmp_path))
    assert train and held_out and train.isdisjoint(held_out)
