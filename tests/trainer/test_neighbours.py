"""Privacy by its definition: what one more example changes, for each kind of data."""

import json
import math

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli import main
from ortgrad.optim import SGD, Privacy
from tests.graphs import normal, parse
from tests.trainer.common import plain_session, trainer

LIMIT = 0.01
WORDS = "[PAD] [UNK] a b c user assistant <end>".split()
TEXTS, LONG = ["a b", "b", "a b", "b a a", "a b"] * 3, "c " * 30 + "c"
TABLE, W = normal(len(WORDS), 4), normal(4, len(WORDS))
MEAN = "first = Constant<value_ints=[1]>()  mean = ReduceMean(e, first)"
SCORES = f"{MEAN}  h = Add(e, mean)  y = MatMul(h, w)"  # every position reads the padding
POOLED = f"{MEAN}  h = Squeeze(mean, first)  y = MatMul(h, w)"
IDS, MASK = "int64[N, T] input_ids", "int64[N, T] attention_mask"


def model(inputs, body, lookup="e = Gather(table, input_ids)"):
    return parse(f"g ({inputs}) => (y) {{ {lookup}  {body} }}", table=TABLE, w=W)


def private(model, loss, noise=0.0, options=None, **settings):
    optimizer = SGD(1.0, privacy=Privacy(noise, LIMIT, **settings))
    return trainer(model, loss, optimizer, kernels="portable", **(options or {}))


def clipped_sum(made, train, count):
    """Of one step, in units of the limit."""
    before = made.parameters.vector.copy()
    train()
    moved = (before - made.parameters.vector) * count / LIMIT
    made.parameters = before
    return moved


@pytest.fixture
def tokenizer(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    made = tokenizers.Tokenizer(words)
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.enable_padding(direction="left")
    made.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    config = {"eos_token": "<end>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"decoder_start_token_id": 0}))
    return tmp_path


def recording(text, folder):
    path = folder / f"{len(text)}.wav"
    pytest.importorskip("soundfile").write(path, normal(len(text) + 2) / 4, 16000)
    return {"audio": path.name, "label": 1}


def chat(text, _):
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": text}]}


KINDS = {
    "text": (model(IDS, POOLED), "cross_entropy", lambda text, _: {"text": text, "label": 1}),
    "triplets": (
        model(IDS, POOLED),
        ortgrad.losses.Triplet(margin=9.0),
        lambda text, _: {"anchor": "a", "positive": text, "negative": "b c"},
    ),
    "tags": (
        model(IDS, SCORES),
        "cross_entropy",
        lambda text, _: {"tokens": text.split(), "tags": [1] * len(text.split())},
    ),
    "language": (model(f"{IDS}, {MASK}", SCORES), "causal_lm", lambda text, _: {"text": text}),
    "chat": (model(IDS, SCORES), "causal_lm", chat),
    "target text": (
        model(
            f"{IDS}, int64[N, S] decoder_input_ids", SCORES, "e = Gather(table, decoder_input_ids)"
        ),
        "cross_entropy",
        lambda text, _: {"source": "a", "target": text},
    ),
    "audio": (
        model(
            "float[N, T] input_values",
            POOLED,
            "last = Constant<value_ints=[2]>()  two = Constant<value_int=2>()  "
            "u = Unsqueeze(input_values, last)  row = Gather(table, two)  e = Add(u, row)",
        ),
        "cross_entropy",
        recording,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_line_adds_its_own_clipped_gradient_and_changes_no_other(kind, tokenizer):
    network, loss, record = KINDS[kind]

    def of(texts):
        path = tokenizer / "data.jsonl"
        path.write_text("".join(json.dumps(record(text, tokenizer)) + "\n" for text in texts))
        options = {"batch_size": len(texts), "tokenizer": tokenizer}
        options |= {"sampling_rate": 16000} if kind == "audio" else {}
        return clipped_sum(made, lambda: made.fit(path, **options), len(texts))

    with private(network, loss, chunk_size=4) as made:
        added = of([*TEXTS[:7], LONG, *TEXTS[7:]]) - of(TEXTS)
        assert np.linalg.norm(added) == pytest.approx(1, abs=0.01)
        np.testing.assert_allclose(added, of([LONG]), atol=0.01)


def examples(texts):
    rows = [np.array([WORDS.index(word) for word in text.split()]) for text in texts]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "target": ids} for ids in rows]


def padded(texts):
    rows, width = examples(texts), max(len(text.split()) for text in texts)
    return {
        name: np.array(
            [np.pad(x[name], (0, width - len(x[name])), constant_values=n) for x in rows]
        )
        for name, n in [("input_ids", 0), ("attention_mask", 0), ("target", -100)]
    }


@pytest.mark.slow
@pytest.mark.parametrize("way", ["map-style", "arrays", "step"])
def test_padding_that_a_mask_shows_is_cut_off(way):
    network = model(f"{IDS}, {MASK}", SCORES)
    with trainer(network, kernels="portable") as plain:
        each = [plain.gradients(padded([text])).vector for text in [*TEXTS, LONG]]

    def train(texts):
        if way == "step":
            return clipped_sum(made, lambda: made.step(padded(texts)), 16)
        data = padded(texts) if way == "arrays" else examples(texts)
        return clipped_sum(made, lambda: made.fit(data, batch_size=len(texts)), len(texts))

    with private(network, "cross_entropy", batch_size=16) as made:
        for texts in (TEXTS, [*TEXTS, LONG]):
            expected = sum(g / np.linalg.norm(g) for g in each[: len(texts)])
            np.testing.assert_allclose(train(texts), expected, atol=0.01)


def test_padding_that_nothing_shows_must_keep_its_length(tmp_path):
    network = model(IDS, POOLED)
    with private(network, "cross_entropy", batch_size=2) as made:
        for rows in (2, 0, 3):
            made.step((np.ones((rows, 5), int), np.ones(rows, int)))
        with pytest.raises(OrtgradError, match="9 long, and was 5"):
            made.step((np.ones((2, 9), int), np.ones(2, int)))
    optimizer = SGD(privacy=Privacy(1.0, batch_size=2))
    with pytest.raises(OrtgradError, match="no fixed size"):
        ortgrad.convert(network, tmp_path, optimizer=optimizer)
    ortgrad.convert(network, tmp_path, optimizer=optimizer, input_shapes={"input_ids": ["N", 5]})


def converted_step(network, loss, batch, folder):
    optimizer = SGD(1.0, privacy=Privacy(0.0, LIMIT, batch_size=1))
    written = ortgrad.convert(network, folder, loss, optimizer)
    session, state = plain_session(written.step), load_file(written.state)
    (shape,) = (x.shape for x in session.get_inputs() if x.name == "random_bits")
    feed = batch | state | {"random_bits": np.zeros(shape, np.int32)}
    loss, w, step = session.run(["loss", "w.next", "step.next"], feed)
    assert math.isnan(loss) and step == 1
    return (state["w"] - w).ravel() / LIMIT


LINEAR = parse("g (float[N, 4] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=W)
DATA = {"x": normal(9, 4), "target": normal(9, 8)}


def test_a_converted_step_takes_targets_of_any_length(tmp_path):
    network = parse("g (float[N, 5, 4] x) => (y) { y = MatMul(x, w) }", w=W)
    batch = {"x": normal(2, 5, 4), "target": np.array([[1, -100], [2, 3]])}
    with trainer(network, "ctc", kernels="portable") as plain:
        each = plain.per_example_gradients(batch)["w"]
    expected = sum(g.ravel() / np.linalg.norm(g) for g in each)
    np.testing.assert_allclose(converted_step(network, "ctc", batch, tmp_path), expected, atol=1e-3)


@pytest.mark.parametrize(("key", "value"), [("x", np.nan), ("x", np.inf), ("target", 1e20)])
def test_an_example_that_is_not_finite_adds_nothing_and_stops_nothing(key, value, tmp_path):
    batch = {name: np.insert(x, 4, value if name == key else 1, 0) for name, x in DATA.items()}
    each = DATA["x"][:, :, None] * (DATA["x"] @ W - DATA["target"])[:, None]
    expected = sum(g.ravel() / np.linalg.norm(g) for g in each)
    with private(LINEAR, "mse", batch_size=1, chunk_size=3, report_loss=True) as made:
        moved = clipped_sum(made, lambda: made.step(batch), 1)
        assert made.steps == 1
    np.testing.assert_allclose(moved, expected, atol=1e-3)
    np.testing.assert_allclose(converted_step(LINEAR, "mse", batch, tmp_path), expected, atol=1e-3)


@pytest.mark.parametrize("report_loss", [False, True])
def test_neighbours_leave_the_same_record_in_a_checkpoint(report_loss, tmp_path, caplog):
    def run(last):
        path = tmp_path / f"{last}.safetensors"
        data = DATA | {"target": np.vstack([DATA["target"][:-1], np.full((1, 8), last, "f")])}
        with private(LINEAR, "mse", 1.0, report_loss=report_loss) as made:
            history = made.fit(data, 9, 5, max_steps=15, checkpoint=path)
        with safe_open(path, "numpy") as file:
            return file.metadata()["trainer"], [report.numbers() for report in history]

    (record, history), (other_record, other_history) = run(0.0), run(1e20)
    assert record == other_record and not caplog.records
    assert (history == other_history) != report_loss


def test_the_loss_is_reported_only_on_request():
    with private(LINEAR, "mse", batch_size=9) as made:
        assert math.isnan(made.step(DATA))
    with private(LINEAR, "mse", batch_size=4, report_loss=True) as made:
        assert made.step(DATA) == pytest.approx(((DATA["x"] @ W - DATA["target"]) ** 2).mean())


def test_random_changes_do_not_go_by_a_rows_number():
    drawn = []

    class Noisy:
        def __len__(self):
            return 1

        def __getitem__(self, _):
            drawn.append(np.random.random())
            return DATA["x"][0], DATA["target"][0]

    last = []
    for _ in range(2):
        with private(LINEAR, "mse") as made:
            made.fit(Noisy())
        last.append(drawn[-1])
    assert last[0] != last[1]


def test_classes_are_not_read_off_the_data():
    data = {"x": DATA["x"], "target": np.array(["well"] * 8 + ["rare disease"])}
    with private(LINEAR, "cross_entropy") as made:
        for _ in range(2):
            with pytest.raises(OrtgradError, match="cannot read classes off the data"):
                made.fit(data)
        assert made.classes is None
        made.fit(data, classes=["well", "ill", "rare disease"])
        made.fit(data)


@pytest.mark.slow
def test_stop_tokens_are_not_read_off_the_data(tokenizer):
    from tokenizers import Tokenizer

    words = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    words.add_special_tokens(["<end>"])
    words.save(str(tokenizer / "tokenizer.json"))
    config = tokenizer / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "c"}))
    data = [chat(text, None) for text in TEXTS]
    with private(model(IDS, SCORES), "causal_lm") as made:
        for given in ({}, {"stop_tokens": ["b"]}):
            with pytest.raises(OrtgradError, match="cannot read stop_tokens off the data"):
                made.fit(data, tokenizer=tokenizer, **given)
        for _ in range(2):
            assert made.fit(data, tokenizer=tokenizer, stop_tokens=["<end>"])


@pytest.mark.slow
def test_the_command_does_not_size_a_head_by_the_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(LINEAR.SerializeToString())
    np.savez("data.npz", x=DATA["x"], target=np.arange(9))
    command = "train model.onnx --data data.npz --loss cross_entropy -o out.onnx --epsilon 3"
    assert main([*command.split(), "--head", "auto"]) == 2
    assert "--class" in capsys.readouterr().err


@pytest.mark.slow
def test_images_are_not_scaled_by_the_brightest(tmp_path):
    image = pytest.importorskip("PIL.Image")
    (tmp_path / "0").mkdir()
    network = parse("g (float[N, 1, 2, 2] x) => (y) { f = Flatten(x)  y = MatMul(f, w) }", w=W)
    options = {"classes": ["0"], "image_mean": [0.0], "image_std": [1.0]}

    def with_one_more(i, brightness):
        levels = (abs(normal(2, 2, seed=i)) * brightness).clip(max=6)
        image.fromarray(levels).save(tmp_path / "0" / f"{i}.tiff")
        return clipped_sum(made, lambda: made.fit(tmp_path, 1, i + 1, **options), i + 1)

    with private(network, "cross_entropy") as made:
        with pytest.raises(OrtgradError, match="cannot read image_range off the data"):
            with_one_more(0, 1)
        options["image_range"] = 0, 3
        sums = [with_one_more(i, 1000 if i == 5 else 1) for i in range(6)]
    assert np.linalg.norm(np.diff(sums, axis=0), axis=1) == pytest.approx(1, abs=0.01)


def test_only_rows_that_are_given_apart_are_validated_on():
    with private(LINEAR, "mse") as made:
        with pytest.raises(OrtgradError, match="part of the private data"):
            made.fit(DATA, validation=0.3)
        assert made.fit(DATA, validation=DATA)[-1].validation["loss"] > 0
