"""With in-batch negatives, `accumulate` batches are one large batch."""

import json
import signal
import warnings

import numpy as np
import pytest

import ortgrad
from ortgrad import OrtgradError, losses, optim
from ortgrad.callbacks import Callback
from ortgrad.trainer import cached
from ortgrad.trainer.engine import Engine
from tests.graphs import normal, parse
from tests.trainer.common import DATA, assert_same, fixed_batch, rows, stateful, trainer

X = {"x": DATA["x"]}
WORDS = "[PAD] a b c d e f g h".split()
TOKENS = "int64[N,T] input_ids, int64[N,T] attention_mask"
TABLE, W = normal(len(WORDS), 6, seed=1).astype("f"), normal(6, 6, seed=2).astype("f")


def encoder(middle="Tanh(e)", inputs=TOKENS):
    return parse(
        f"""g ({inputs}) => (float[N,T,6] last_hidden_state) {{
            ratio = Constant<value_float=0.3>()  on = Constant<value=bool {{1}}>()
            e = Gather(table, input_ids)  h = {middle}  last_hidden_state = MatMul(h, w) }}""",
        table=TABLE,
        w=W,
    )


def towers():
    return parse(
        f"""g (float[N,64] x, {TOKENS}) => (float[N,6] image, float[N,T,6] text) {{
            image = MatMul(x, w)  text = Gather(table, input_ids) }}""",
        table=TABLE,
        w=normal(64, 6).astype("f"),
    )


def tokens(count, seed=0, width=5, side=1):
    rng = np.random.default_rng(seed)
    mask = (np.arange(width) < rng.integers(1, width + 1, (count, 1))).astype(np.int64)[:, ::side]
    return {"input_ids": rng.integers(1, len(WORDS), mask.shape) * mask, "attention_mask": mask}


def tokenizer_in(folder):
    library = pytest.importorskip("tokenizers")
    made = library.Tokenizer(library.models.WordLevel({x: i for i, x in enumerate(WORDS)}, "[PAD]"))
    made.pre_tokenizer = library.pre_tokenizers.Whitespace()
    made.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def text(rng):
    return " ".join(rng.choice(WORDS[1:], rng.integers(1, 6)))


def sgd(model, loss, **options):
    return trainer(model, loss, optim.SGD(0.01), **options)


LEFT = tokens(40, side=-1) | {"position_ids": np.zeros((40, 5), np.int64)}
NESTED = losses.MultipleNegatives(texts=4, matryoshka_dims=[6, 2], matryoshka_weights=[1, 3])
CLIP = losses.Contrastive(paired_with="text")
CASES = {
    "pairs": (None, "multiple_negatives", X, {}),
    "labels": (None, "contrastive", DATA, {"kernels": "portable"}),
    "fixed size": (fixed_batch(10), "contrastive", DATA, {}),
    "tokens": (encoder(), NESTED, tokens(40), {"recompute": "auto"}),
    "padded left": (encoder(inputs=f"{TOKENS}, int64[N,T] position_ids"), NESTED, LEFT, {}),
    "clip": (towers(), CLIP, X | tokens(40), {"output": "image"}),
    "fp16": (None, "multiple_negatives", X, {"precision": "fp16"}),
    "bf16": (None, "multiple_negatives", X, {"precision": "bf16"}),
}


@pytest.mark.parametrize("case", CASES)
def test_steps_make_the_update_of_their_concatenation(case, monkeypatch):
    monkeypatch.setattr(cached, "_SIMILARITIES", 200)
    model, loss, data, options = CASES[case]
    whole = sgd(None if case == "fixed size" else model, loss, output=options.get("output"))
    parts, before = sgd(model, loss, accumulate=3, **options), whole.parameters.vector
    own, loss = whole.gradients(rows(data, 0, 8)).loss, whole.step(rows(data, 0, 20))
    while not parts.steps:  # fp16 has to find its scale
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*loss scale has been halved")
            found = [parts.step(rows(data, *ends)) for ends in ((0, 8), (8, 16), (16, 20))]
    tolerance = {"fp16": 1e-2, "bf16": 5e-2}.get(case, 1e-4)
    assert [found[0], found[-1]] == pytest.approx([own, loss], rel=tolerance)
    ours, wanted = (made.parameters.vector - before for made in (parts, whole))
    assert np.linalg.norm(ours - wanted) < tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("loss", "labels"),
    [("multiple_negatives", None), ("contrastive", None), ("contrastive", "xyz")],
)
def test_fit_takes_windows_as_it_takes_large_batches(loss, labels, tmp_path):
    rng, options = np.random.default_rng(0), {"tokenizer": tokenizer_in(tmp_path)}
    data = [{"anchor": text(rng), "positive": text(rng)} for _ in range(17)]
    data = [x | {"label": str(rng.choice([*labels]))} for x in data] if labels else data
    optimizer = optim.SGD(0.01, momentum=0.5, clip_norm=5, schedule=optim.Schedule("linear"))
    whole, parts = (trainer(encoder(), loss, optimizer, accumulate=n) for n in (1, 4))
    wanted, found = whole.fit(data, 2, 12, **options), parts.fit(data, 2, 3, **options)
    assert_same(parts.parameters, whole.parameters, 1e-5)
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.numbers() == pytest.approx(theirs.numbers(), rel=1e-4)
        assert (ours.step, ours.batches, ours.total_batches) == (theirs.step, theirs.batches, 4)


@pytest.mark.parametrize(
    ("model", "data"), [(encoder("Dropout(e, ratio, on)"), tokens(16)), (stateful(), X)]
)
def test_both_passes_have_the_same_dropout_masks(model, data, tmp_path):
    made = sgd(model, losses.MultipleNegatives(temperature=1), accumulate=2)
    made.save_checkpoint(tmp_path / "start")
    start = made.parameters.vector

    def loss_at(point):
        made.load_checkpoint(tmp_path / "start")
        made.parameters = point
        return [made.step(rows(data, first, first + 8)) for first in (0, 8)][-1]

    loss_at(start)
    gradient = (start - made.parameters.vector) / 0.01
    way = gradient / np.linalg.norm(gradient)
    slope = (loss_at(start + 0.01 * way) - loss_at(start - 0.01 * way)) / 0.02
    assert slope == pytest.approx(np.linalg.norm(gradient), rel=2e-3)


@pytest.mark.parametrize("middle", ["Tanh(e)", "Dropout(e, ratio, on)"])
def test_a_batch_that_is_mostly_padding_is_taken_in_parts(middle, monkeypatch):
    batch, widths = tokens(40, width=60), []
    for x in batch.values():
        x[::2, 4:] = 0
    embed = Engine.embed

    def noting(engine, part, *others):
        widths.append(part["input_ids"].shape[1])
        return embed(engine, part, *others)

    monkeypatch.setattr(Engine, "embed", noting)
    loss = losses.MultipleNegatives(temperature=1)
    made = sgd(encoder(middle), loss, kernels="portable")
    start, found = made.parameters.vector, made.gradients(batch)
    assert min(widths) <= 4
    if middle == "Tanh(e)":
        wanted = sgd(encoder(), loss, detect_anomaly=True).gradients(batch)  # in one piece
        assert_same(found, wanted, 1e-5)
        assert found.loss == pytest.approx(wanted.loss)

    def loss_at(point):
        made.parameters = point
        return made.gradients(batch).loss

    way = found.vector / (norm := np.linalg.norm(found.vector))
    slope = (loss_at(start + 0.02 * way) - loss_at(start - 0.02 * way)) / 0.04
    assert slope == pytest.approx(norm, rel=5e-3)
    made.parameters = start
    made.step(batch)
    np.testing.assert_allclose(made.parameters.vector, start - 0.01 * found.vector, atol=1e-6)


def test_a_window_is_skipped_as_a_whole():
    """The second batch's loss is finite, and its gradient is not."""
    model = stateful()
    model.graph.node.insert(0, parse("g (float[N] z) => (x) { x = Sqrt(z) }").graph.node[0])
    model.graph.node.insert(0, parse("g (float[N] u) => (z) { z = Mul(u, u) }").graph.node[0])
    model.graph.node[0].input[1], model.graph.input[0].name = "gain", "u"
    model.graph.initializer.extend(
        parse("g () => (gain) {}", gain=np.ones(64, "f")).graph.initializer
    )
    good = [{"u": abs(DATA["x"][i : i + 8]) + 0.1} for i in (0, 8)]
    made, other = (sgd(model, "multiple_negatives", accumulate=2) for _ in range(2))
    for bad in (0.0, np.nan):
        made.step(good[0])
        with pytest.warns(RuntimeWarning, match="Skipped"):
            made.step({"u": good[1]["u"] * np.float32(bad)})
        assert_same(made.weights, other.weights)
    for batch in good:
        assert made.step(batch) == other.step(batch)
    assert_same(made.weights, other.weights)


def test_the_node_that_is_not_finite_is_named():
    made = sgd(encoder("Log(e)"), "multiple_negatives", accumulate=2, detect_anomaly=True)
    made.step(tokens(4))
    with pytest.raises(ortgrad.DivergedError, match="forward pass of Log"):
        made.step(tokens(4))


def test_a_checkpoint_within_a_window_holds_its_batches(tmp_path):
    made, other = (sgd(stateful(), "multiple_negatives", accumulate=3) for _ in range(2))
    batch = {"x": DATA["x"][:8].copy()}
    for first in (0, 8):
        batch["x"][:] = DATA["x"][first : first + 8]  # as a loader refills its arrays
        made.step(batch)
    made.save_checkpoint(tmp_path / "run")
    other.load_checkpoint(tmp_path / "run")
    ortgrad.export_state(stateful(), tmp_path / "run", tmp_path / "model.onnx")
    assert made.step(rows(X, 16, 24)) == other.step(rows(X, 16, 24))
    assert_same(made.weights, other.weights)
    assert other.steps == 1


def test_an_interrupted_fit_goes_on_exactly(tmp_path, interruptible):
    class Interrupt(Callback):
        def on_step(self, trainer, report):
            signal.raise_signal(signal.SIGINT)

    whole, cut, resumed = (sgd(stateful(), "multiple_negatives", accumulate=3) for _ in range(3))
    whole.fit(X, 2, 4)
    with pytest.raises(KeyboardInterrupt):
        cut.fit(X, 2, 4, checkpoint=tmp_path / "run", callbacks=[Interrupt()])
    resumed.fit(X, 2, 4, checkpoint=tmp_path / "run", resume=True)
    assert (cut.steps, resumed.steps) == (1, 4)
    assert_same(resumed.weights, whole.weights)


def test_what_cannot_be_cached_is_refused(tmp_path):
    with pytest.raises(OrtgradError, match=r"converted step cannot.*raise batch_size"):
        ortgrad.convert(encoder(), tmp_path, "multiple_negatives", accumulate=2)
    noisy = encoder("Mul(e, e) r = RandomUniformLike(e) k = Add(h, r)")
    noisy.graph.node[-1].input[0] = "k"
    with pytest.raises(OrtgradError, match=r"RandomUniformLike.*draw anew"):
        sgd(noisy, "multiple_negatives", accumulate=2).step(tokens(4))
    made = sgd(encoder(), "multiple_negatives", accumulate=2)
    with pytest.raises(OrtgradError, match="whole window"):
        made.gradients(tokens(4))
    made.step(tokens(6))
    with pytest.raises(OrtgradError, match="as many negatives"):
        made.step(tokens(6) | {"texts": np.array(3)})


def by_hand(records, candidates):
    """Each anchor's cross entropy among its positive and these other texts."""

    def embedded(text):
        x = (np.tanh(TABLE[[*map(WORDS.index, text.split())]]) @ W).mean(0)
        return x / np.linalg.norm(x)

    found = []
    for record, others in zip(records, candidates, strict=True):
        scores = [embedded(record["anchor"]) @ embedded(x) for x in (record["positive"], *others)]
        found.append(np.log(np.exp(scores).sum()) - scores[0])
    return np.mean(found)


PAIRS = [("a b", "c"), ("a b", "d e"), ("f", "c"), ("g", "a b"), ("h", "b a")]
REPEATED = [{"anchor": a, "positive": b} for a, b in PAIRS]
OTHERS = [[b for _, b in PAIRS[:i] + PAIRS[i + 1 :]] for i in range(5)]
LISTS = [["d", "e f"], [], ["g"]]
LISTED = [
    {"anchor": x, "positive": f"{x} h", "negatives": y} for x, y in zip("abc", LISTS, strict=True)
]


@pytest.mark.parametrize(
    ("records", "options", "candidates"),
    [
        (REPEATED, {}, [["b a"], ["c", "b a"], ["d e", "a b", "b a"], *OTHERS[3:]]),
        (REPEATED, {"mask_duplicates": False}, OTHERS),
        (LISTED, {}, [[f"{x} h", f"{y} h", "d", "e f", "g"] for x, y in ("bc", "ac", "ab")]),
        (LISTED[::2], {"texts": 3}, [["c h", "d", "g"], ["a h", "d", "g"]]),
    ],
)
def test_an_anchors_negatives(records, options, candidates, tmp_path):
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    made = sgd(encoder(), losses.MultipleNegatives(temperature=1, **options), accumulate=9)
    found = made.evaluate(path, tokenizer=tokenizer_in(tmp_path))["loss"]
    [epoch] = made.fit(path, 1, 1, tokenizer=tokenizer_in(tmp_path))
    assert [found, epoch.loss] == pytest.approx([by_hand(records, candidates)] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("negatives", "message"), [([], "item 2 of the data has 2"), (["a", 1], "item 2.*not valid")]
)
def test_a_bad_list_of_negatives_is_named(negatives, message, tmp_path):
    records = [LISTED[0], LISTED[1] | {"negatives": negatives}]
    with pytest.raises(OrtgradError, match=message):
        sgd(encoder(), "triplet").evaluate(records, tokenizer=tokenizer_in(tmp_path))


def test_clip_leaves_out_a_copy_of_a_caption():
    batch = {name: x[[0, 1, 0]] for name, x in tokens(2).items()} | rows(X, 0, 3)
    made = sgd(towers(), CLIP, output="image")
    image, words = made.predict(batch).values()
    sides = image, (words * batch["attention_mask"][..., None]).sum(1)
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in sides)
    odds = np.exp(20.0 * a.astype(float) @ b.T) * [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    wanted = -np.log([odds.diagonal() / odds.sum(axis) for axis in (0, 1)]).mean()
    assert made.step(batch) == pytest.approx(wanted, rel=1e-4)
