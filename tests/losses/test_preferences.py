"""DPO, distillation on chats and the reward loss, with all that they combine with."""

import json
import math

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import ortgrad
from models.decoder import Decoder
from ortgrad import OrtgradError
from ortgrad.data import dataset
from ortgrad.losses import DPO, KLDivergence, preferences
from ortgrad.optim import SGD
from ortgrad.runtime import Session
from tests.compiler.native import functions_run, watching
from tests.graphs import parse
from tests.oracle import ON_OLDEST_RUNTIME

WORDS = "<pad> <end> user assistant what is it a cat dog tree good bad".split()
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
PAIRS = [
    {"prompt": "what is it", "chosen": " a good cat", "rejected": " a dog"},
    {"prompt": "what is a tree", "chosen": " good", "rejected": " it is bad"},
    {"prompt": "a dog is", "chosen": " good", "rejected": " a bad tree"},
]
LORA = ortgrad.LoRA(2)


def said(*texts):
    return [{"role": r, "content": x} for r, x in zip(["user", "assistant"], texts, strict=False)]


def with_tokenizer(folder, words=WORDS):
    folder.mkdir(exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<end>", "pad_token": "<pad>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def language_model(folder, seed=0, words=WORDS, rows="N"):
    """Each token sees the sum of those before it."""
    rng, shapes = np.random.default_rng(seed), {"table": (16, 8), "up": (8, 8), "head": (8, 16)}
    ids = f"int64[{rows}, T] input_ids, int64[{rows}, T] attention_mask"
    model = parse(
        f"""g ({ids}) => (float[{rows}, T, 16] logits) {{
            one = Constant<value = int64 {{1}}>()  e = Gather(table, input_ids)  m = MatMul(e, up)
            s = CumSum(m, one)  hidden = Tanh(s)  logits = MatMul(hidden, head) }}""",
        **{name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()},
    )
    (with_tokenizer(folder, words) / "model.onnx").write_bytes(model.SerializeToString())
    return folder


def log_softmax_of(folder, text, temperature=1):
    ids = np.array([[WORDS.index(word) for word in text.split()]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    z = onnxruntime.InferenceSession(folder / "model.onnx").run(None, feed)[0][0] / temperature
    return ids[0], z - np.log(np.exp(z).sum(-1, keepdims=True))


def answer_log_p(folder, pair, key):
    ids, log_p = log_softmax_of(folder, f"{pair['prompt']}{pair[key]} <end>")
    return log_p[np.arange(len(ids) - 1), ids[1:]][len(pair["prompt"].split()) - 1 :].sum()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("other"), seed=1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({}, lambda a, b, *_: -np.log(sigmoid(a - b))),
        (
            {"label_smoothing": 0.1},
            lambda a, b, *_: -0.9 * np.log(sigmoid(a - b)) - 0.1 * np.log(sigmoid(b - a)),
        ),
        ({"loss_type": "hinge"}, lambda a, b, *_: np.maximum(1 - a + b, 0)),
        ({"loss_type": "ipo"}, lambda a, b, m, n: ((a / m - b / n) / 0.5 - 1 / (2 * 0.5)) ** 2),
        ({"loss_type": "apo_zero"}, lambda a, b, *_: 1 - sigmoid(a) + sigmoid(b)),
        ({"loss_type": "apo_down"}, lambda a, b, *_: sigmoid(a) + 1 - sigmoid(a - b)),
    ],
)
def test_each_loss_type_against_a_teacher(settings, formula, base, other):
    keys = "chosen", "rejected"
    rewards = [[answer_log_p(base, x, k) - answer_log_p(other, x, k) for x in PAIRS] for k in keys]
    lengths = [[len(x[key].split()) + 1 for x in PAIRS] for key in keys]
    found = ortgrad.evaluate(base, PAIRS, DPO(beta=0.5, **settings), teacher=other, batch_size=2)
    expected = formula(*0.5 * np.array(rewards), *np.array(lengths)).mean()
    assert found["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_fixed_batch_is_padded(base, other, tmp_path):
    fixed, teacher = (language_model(tmp_path / f"{seed}", seed, rows=4) for seed in (0, 1))
    expected = ortgrad.evaluate(base, PAIRS, "dpo", teacher=other)
    assert ortgrad.evaluate(fixed, PAIRS, "dpo", teacher=teacher) == pytest.approx(expected)


def test_an_export_is_not_compared_with_itself(base, tmp_path):
    trainer = ortgrad.Trainer(base, "dpo", SGD(1.0), lora=LORA)
    trainer.fit(PAIRS, 5)
    trainer.export(tuned := tmp_path / "tuned")
    trainer.export_adapter(adapter := tmp_path / "adapter")
    expected = pytest.approx(trainer.evaluate(PAIRS), rel=1e-3)
    assert trainer.evaluate(PAIRS)["reward_accuracy"] == 1
    assert ortgrad.evaluate(tuned, PAIRS, teacher=base) == expected
    assert ortgrad.evaluate(base, PAIRS, lora=adapter) == expected
    with pytest.raises(OrtgradError, match="Give that one as teacher"):
        ortgrad.evaluate(tuned, PAIRS)
    second = ortgrad.Trainer(tuned, lora=LORA).evaluate(PAIRS)
    assert second["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_later_epochs_do_not_run_the_reference(base, monkeypatch):
    trainer, runs, run = ortgrad.Trainer(base, "dpo", kernels="portable"), [], Session.run

    def counted(session, *arguments, **options):
        runs.append(session)
        return run(session, *arguments, **options)

    monkeypatch.setattr(Session, "run", counted)
    trainer.fit(PAIRS, 4, 2)
    assert len(runs) == 2


def test_resuming_and_accumulating_change_nothing(base, tmp_path):
    def trained(*epochs, size=4, accumulate=1):
        for count in epochs:
            trainer = ortgrad.Trainer(base, "dpo", SGD(1.0), accumulate=accumulate)
            saving = {"checkpoint": tmp_path / f"{epochs}-{size}", "resume": count > epochs[0]}
            trainer.fit(PAIRS, count, size, **saving)
        return trainer.parameters["up"]

    expected = trained(3)
    np.testing.assert_allclose(trained(1, 3), expected, atol=1e-5)
    np.testing.assert_allclose(trained(3, size=2, accumulate=2), expected, atol=1e-5)


def batch_of_pairs():
    """Three rows share a beginning, and the pairs' prompts differ in length."""
    ids = np.random.default_rng(0).integers(2, 16, (4, 9))
    ids[1:3, :3], ids[3, :5] = ids[0, :3], ids[2, :5]
    ids[2, :2] = ids[3, :2] = ids[0, :2]
    place = np.arange(9)
    mask = place < np.array([[9], [5], [7], [8]])
    labels = np.where(mask & (place >= np.array([[3], [3], [5], [5]])), ids, -100)
    return {"input_ids": ids * mask, "attention_mask": mask.astype(np.int64), "target": labels}


@pytest.mark.parametrize("loss", ["dpo", "bradley_terry"])
def test_each_pair_has_a_gradient_of_its_own(loss, base):
    batch, head = batch_of_pairs(), None
    if loss == "bradley_terry":
        batch["target"], head = np.zeros(4), ortgrad.Head(1, pooling="last")
    trainer = ortgrad.Trainer(base, loss, head=head)
    each = trainer.per_example_gradients(batch)["up"]
    np.testing.assert_allclose(each.mean(0), trainer.gradients(batch)["up"], atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(ON_OLDEST_RUNTIME, reason="it lacks GatherBlockQuantized")
def test_layers_skip_padding_and_repeated_tokens(tmp_path, monkeypatch):
    Decoder(2, 64, 96, 4, 2, 1024, 16).save(path := tmp_path / "model.onnx")

    def gradients():
        return ortgrad.Trainer(path, "dpo", lora=LORA, device="cpu").gradients(batch_of_pairs())

    with watching() as nodes:
        found = gradients()
    shapes = {y.spec.shape for node in nodes for y in node.outputs if y.spec.shape}
    assert "linear_cross_entropy" in functions_run(nodes)
    assert not [s for s in shapes if len(s) == 3 and s[0] != 1 and s[2] in (96, 1024)]
    monkeypatch.setattr(preferences, "needed_logits", lambda _ctx, _labels, *logits: logits)
    for name, expected in gradients().items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(ON_OLDEST_RUNTIME, reason="it lacks GatherBlockQuantized")
def test_adapters_that_an_export_keeps_belong_to_the_reference(tmp_path):
    Decoder(1, 32, 32, 2, 1, 16, 16).save(path := tmp_path / "model.onnx")
    batch, options = batch_of_pairs(), {"lora": LORA, "kernels": "portable"}
    supervised = ortgrad.Trainer(path, "causal_lm", SGD(1.0), **options)
    supervised.step(batch)
    supervised.export(tuned := tmp_path / "tuned.onnx")
    trainer = ortgrad.Trainer(tuned, "dpo", SGD(1.0), **options)
    assert trainer.step(batch) == pytest.approx(math.log(2), abs=1e-5)
    trainer.export(preferring := tmp_path / "preferring.onnx")
    found = ortgrad.evaluate(preferring, batch, teacher=tuned, kernels="portable")
    assert found["reward_margin"] > 1e-3
    assert trainer.evaluate(batch) == pytest.approx(found, abs=1e-4)
    with pytest.raises(OrtgradError, match="Give that one as teacher"):
        ortgrad.evaluate(preferring, batch)


SHOWN = "user what<end>assistant ⟦cat<end>⟧ user what<end>assistant ⟦dog<end>⟧"


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": said("what", "cat"), "rejected": said("what", "dog")},
        {"prompt": "what", "chosen": said("what", "cat"), "rejected": said("what", "dog")},
        {"prompt": said("what"), "chosen": said("what", "cat"), "rejected": said("what", "dog")},
        {"prompt": said("what"), "chosen": "cat", "rejected": "dog"},
        {"question": "what", "chosen": said("", "cat")[1], "rejected": said("", "dog")[1]},
    ],
)
def test_data_sets_spell_a_pair_in_many_ways(record, base):
    shown = "".join(str(ortgrad.preview([record], model=base)).splitlines()[1:])
    assert shown.replace(" ", "") == SHOWN.replace(" ", "")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a cat"}, 'has the keys "chosen" and "rejected"'),
        ({"chosen": "a", "rejected": None}, "not valid text"),
        ({"chosen": said("what", "cat"), "rejected": []}, "is empty, or no list of messages"),
        ({"chosen": said("what", "cat"), "rejected": [{"content": "a"}]}, "it has no role"),
        (PAIRS[0] | {"system": "good"}, "would be left out"),
        (PAIRS[0] | {"prompt": "a " * 9}, "1 of 1 pairs are left out"),
    ],
)
def test_bad_pairs_are_refused(record, message, base, other):
    with pytest.raises(OrtgradError, match=message):
        ortgrad.evaluate(base, [record], "dpo", teacher=other, max_length=8)


def test_another_loss_or_a_metric_of_labels_is_refused(base):
    with pytest.raises(OrtgradError, match="--loss dpo"):
        ortgrad.evaluate(base, PAIRS, "causal_lm")
    implicit = [{"chosen": said("what is it", "a cat"), "rejected": said("what is it", "a dog")}]
    with pytest.raises(OrtgradError, match=r"--loss dpo.*--column chosen"):
        ortgrad.evaluate(base, implicit, "causal_lm")
    chosen = ortgrad.evaluate(base, implicit, "causal_lm", columns=["chosen"])
    assert chosen == ortgrad.evaluate(base, [{"messages": implicit[0]["chosen"]}], "causal_lm")
    with pytest.raises(OrtgradError, match="no target that metrics could use"):
        ortgrad.Trainer(base, "dpo", metrics=["f1"])


def test_data_that_streams_leaves_out_the_same_pairs(base, other, tmp_path, monkeypatch):
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    expected = ortgrad.evaluate(base, PAIRS[::2], "dpo", teacher=other, max_length=4)
    monkeypatch.setattr(dataset, "WINDOW_BYTES", 1)
    assert ortgrad.evaluate(base, path, "dpo", teacher=other, max_length=4) == expected


def test_distillation_counts_only_the_answers(base, other, tmp_path):
    turns, terms = [("what is it", "a cat"), ("it", "a good tree")], []
    for question, answer in turns:
        text = f"user {question} <end> assistant {answer} <end>"
        student, teacher = (log_softmax_of(x, text, 2)[1] for x in (base, other))
        terms += [*(np.exp(teacher) * (teacher - student)).sum(1)[-len(answer.split()) - 2 : -1]]
    chats = [{"messages": said(*turn)} for turn in turns]
    with watching() as nodes:
        trainer = ortgrad.Trainer(base, KLDivergence(temperature=2), teacher=other, lora=LORA)
    assert trainer.fit(chats)[0].loss == pytest.approx(4 * np.mean(terms), rel=1e-5)
    shapes = {y.spec.shape for node in nodes for y in node.outputs if y.spec.shape}
    assert not [s for s in shapes if len(s) == 3 and s[0] != 1 and s[2] == 16]
    trainer.export(tmp_path / "student")
    as_language_model = ortgrad.evaluate(tmp_path / "student", chats, "causal_lm")
    assert ortgrad.evaluate(tmp_path / "student", chats) == as_language_model


def test_distillation_on_arrays_needs_no_target(base, other):
    trainer, batch = ortgrad.Trainer(base, "kl_div", teacher=other), batch_of_pairs()
    batch["target"] = np.where(batch["attention_mask"], batch["input_ids"], -100)
    inputs = {name: x for name, x in batch.items() if name != "target"}
    assert trainer.evaluate(inputs) == trainer.evaluate(batch)
    assert trainer.gradients(inputs).loss == trainer.gradients(batch).loss


def test_a_teacher_with_another_vocabulary_is_refused(base, tmp_path):
    teacher = language_model(tmp_path, words=[*WORDS[:2], *WORDS[:1:-1]])
    with pytest.raises(OrtgradError, match="another vocabulary"):
        ortgrad.Trainer(base, "kl_div", teacher=teacher)


def test_a_head_reads_the_last_token_under_either_padding():
    model = parse(
        """g (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, 4] hidden) {
            hidden = Gather(table, input_ids) }""",
        table=np.eye(4, dtype=np.float32),
    )
    trainer = ortgrad.Trainer(model, "mse", head=ortgrad.Head(1, pooling="last"))
    ids = np.array([[1, 2, 3], [1, 2, 0], [0, 3, 1]])
    found = trainer.predict({"input_ids": ids, "attention_mask": ids.clip(0, 1)})["logits"]
    weights = trainer.parameters
    np.testing.assert_allclose(found, weights["head.weight"][[3, 2, 1]] + weights["head.bias"])


def test_a_head_replaces_a_capped_last_layer_with_its_adapter():
    shapes = {"table": (9, 4), "w": (4, 9), "a": (4, 2), "b": (2, 9), "cap": ()}
    model = parse(
        """g (int64[N, T] input_ids) => (float[N, T, 9] logits) {
            hidden = Gather(table, input_ids)  z = MatMul(hidden, w)  low = MatMul(hidden, a)
            change = MatMul(low, b)  s = Add(z, change)  t = Tanh(s)  logits = Mul(t, cap) }""",
        **{name: np.full(shape, 0.3, np.float32) for name, shape in shapes.items()},
    )
    trainer = ortgrad.Trainer(model, "mse", head=ortgrad.Head(1, pooling="last"))
    assert trainer.parameters["head.weight"].shape == (4, 1)


def test_a_reward_model_needs_a_head(base):
    with pytest.raises(OrtgradError, match="--head 1 --pooling last"):
        ortgrad.Trainer(base, "bradley_terry")
