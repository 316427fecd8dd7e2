"""Every network and every loss, in each precision, with and without replay, from end to end."""

import numpy as np
import onnxruntime
import pytest

from models.zoo import ARCHITECTURES
from ortgrad import Head
from ortgrad.losses.attach import BY_NAME
from tests.cuda.exports import path_of
from tests.cuda.observe import report_bytes, trace
from tests.runtime.graphs import parse
from tests.trainer.common import trainer

PRECISIONS = ["fp32", "fp16", "bf16"]
ROWS, LENGTH = 10, 6  # two whole batches and a short one
LABELS = {
    "unet": (16, 16),
    **dict.fromkeys(["lstm_tagger", "gpt2", "llama", "t5", "whisper"], (LENGTH,)),
}
DECODERS = ("gpt2", "llama")

GROUPED = {"multiple_negatives": 2, "cosine_similarity": 2, "triplet": 3}
ON_PREFERENCES = "dpo", "bradley_terry"
SCORES = np.ones((ROWS, 5), np.float32)
TARGETS = {
    **dict.fromkeys(sorted(BY_NAME.keys() - {"ctc", "grpo", *GROUPED, *ON_PREFERENCES}), SCORES),
    **dict.fromkeys(["cross_entropy", "contrastive", "dice", "focal"], np.zeros(ROWS, np.int64)),
    "causal_lm": np.zeros((ROWS, LENGTH), np.int64),
    "function": SCORES,
    "model": SCORES,
}
OWN_LOSSES = {
    "function": lambda y, target: abs(y - target).max(1).mean(),
    "model": parse("""(float[N,5] y, float[N,5] target) => (float loss) {
        d = Sub(y, target) loss = ReduceSumSquare<keepdims=0>(d) }"""),
}

pytestmark = [
    pytest.mark.parametrize("precision", PRECISIONS),
    pytest.mark.parametrize("replay", [False, True], ids=["plain", "replayed"]),
]


def run_through(made, data, folder):
    """Returns the trace of one more step."""
    with made:
        with trace() as seen:
            made.fit(data, batch_size=4)
        assert made.steps == 3
        assert "loss" in made.evaluate(data)
        inputs = {name: x for name, x in data.items() if name != "target"}
        assert [len(y) for y in made.predict(inputs).values()] == [ROWS]

        made.save_checkpoint(folder / "state")
        made.load_checkpoint(folder / "state")
        with trace() as resumed:
            made.step({name: x[:4] for name, x in data.items()})
        assert made.steps == 4
    assert resumed.capture == resumed.allocate == []
    assert bool(resumed.replay) == bool(seen.replay)
    return resumed


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_network(name, precision, replay, tmp_path, caplog):
    network = ARCHITECTURES[name]
    exporter = network.exporters[(PRECISIONS.index(precision) + replay) % len(network.exporters)]
    labels = np.zeros((ROWS, *LABELS.get(name, ())), np.int64)
    loss = "causal_lm" if name in DECODERS else "cross_entropy"
    options = {"device": "cuda", "precision": precision, "cuda_graph": replay}
    made = trainer(path_of(f"{name}-{exporter}"), loss, **options)
    step = run_through(made, {**network.inputs(ROWS, LENGTH), "target": labels}, tmp_path)
    if name == "lstm_tagger":
        assert ("the subgraph of Scan" in caplog.text) == replay
    elif "needs onnxruntime-gpu 1.32" in caplog.text:
        assert onnxruntime.__version__.startswith("1.26") and exporter == "dynamo"
        assert (step.replay, step.download) == ([], [report_bytes(precision)])
    else:  # only a step without copies can be recorded
        assert (len(step.replay), step.download) == (replay, [report_bytes(precision)])


@pytest.mark.parametrize("loss", ["ctc", *GROUPED])
def test_loss_on_sequences(loss, precision, replay):
    text = "(float[N,T,3] x, int64[N,T] attention_mask) => (float[N,T,5] y) { y = MatMul(x, w) }"
    model = parse(text, w=np.ones((3, 5), np.float32))
    batch = {"x": np.ones((6, 4, 3), np.float32), "attention_mask": np.ones((6, 4), np.int64)}
    targets = {"ctc": np.ones((6, 2), np.int64), "cosine_similarity": np.ones(6, np.float32)}
    batch |= {"target": targets[loss]} if loss in targets else {}
    with trainer(model, loss, device="cuda", precision=precision, cuda_graph=replay) as made:
        made.step(batch)
        with trace() as step:
            made.step(batch)
    if loss != "ctc":  # its Scan cannot be recorded
        assert (len(step.replay), step.download) == (replay, [report_bytes(precision)])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_in_batch_negatives_of_texts(accumulate, precision, replay):
    text = """(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,5] y) {
        e = Gather(table, input_ids)  y = MatMul(e, w) }"""
    model = parse(text, table=np.ones((5, 3), np.float32), w=np.ones((3, 5), np.float32))
    batch = dict.fromkeys(["input_ids", "attention_mask"], np.ones((6, 4), np.int64))
    options = {"device": "cuda", "precision": precision, "cuda_graph": replay}
    options |= {"accumulate": accumulate, "loss_options": {"matryoshka_dims": [5, 2]}}
    with trainer(model, "multiple_negatives", **options) as made:
        made.fit(batch, 2, 3)  # in the shape of the steps, since 1.26 records only one
        made.step(batch)
        with trace() as step:
            made.step(batch)
    if accumulate == 1:
        assert (len(step.replay), step.download) == (replay, [report_bytes(precision)])


@pytest.mark.parametrize("loss", ON_PREFERENCES)
def test_loss_on_preferences(loss, precision, replay, caplog):
    text = """(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,5] logits) {
        e = Gather(table, input_ids)  m = MatMul(e, up)  h = Tanh(m)  logits = MatMul(h, w) }"""
    shapes = {"table": (5, 3), "up": (3, 3), "w": (3, 5)}
    model = parse(text, **{name: np.ones(shape, np.float32) for name, shape in shapes.items()})
    batch = dict.fromkeys(["input_ids", "attention_mask", "target"], np.ones((6, 4), np.int64))
    options = {"device": "cuda", "precision": precision, "cuda_graph": replay}
    if loss == "bradley_terry":
        batch["target"], options["head"] = np.zeros(6, np.float32), Head(1, pooling="last")
    with trainer(model, loss, **options) as made:
        made.step(batch)
        with trace() as step:
            made.step(batch)
    if "needs onnxruntime-gpu 1.32" in caplog.text:  # for the GatherND of the last token
        assert onnxruntime.__version__.startswith("1.26") and loss == "bradley_terry"
        replay = False
    assert (len(step.replay), step.download) == (replay, [report_bytes(precision)])


@pytest.mark.parametrize("loss", TARGETS)
def test_loss(loss, precision, replay, tmp_path):
    axes, sizes = ("N,T", (ROWS, LENGTH)) if loss == "causal_lm" else ("N", (ROWS,))
    text = f"(float[{axes},3] x) => (float[{axes},5] y) {{ y = MatMul(x, w) }}"
    model = parse(text, w=np.ones((3, 5), np.float32))
    options = {"device": "cuda", "precision": precision, "cuda_graph": replay}
    made = trainer(model, OWN_LOSSES.get(loss, loss), **options)
    data = {"x": np.ones((*sizes, 3), np.float32), "target": TARGETS[loss]}
    step = run_through(made, data, tmp_path)
    assert (len(step.replay), step.download) == (replay, [report_bytes(precision)])
