"""A language model on its data: packing, resuming and the preview."""

import json

import numpy as np
import onnx
import pytest

from ortgrad import OrtgradError, optim
from ortgrad.cli import main
from tests.data.text.common import chat, save_folder, save_lines
from tests.graphs import normal, parse
from tests.trainer.common import assert_same, trainer

RANDOM = np.random.default_rng(0)
RECORDS = [
    {"input_ids": RANDOM.integers(9, size=n).tolist()} for n in [12, 2, 3, 5, 4, 7, 3, 2] * 2
]
CAUSAL = """n = Shape<start=1>(input_ids) square = Concat<axis=0>(n, n)
    ones = ConstantOfShape<value=float[1] {1}>(square) lower = Trilu<upper=0>(ones)"""
MASKS = {
    "additive": ("float[N,1,T,T] attention_mask", "bias = Squeeze(attention_mask, second)"),
    "boolean": (
        "bool[N,1,T,T] attention_mask",
        "m = Squeeze(attention_mask, second) f = Cast<to=1>(m) bias = Log(f)",
    ),
    "from positions": (
        "",
        CAUSAL
        + """ starts = Equal(position_ids, zero) s = Cast<to=7>(starts) own = CumSum(s, one)
        a = Unsqueeze(own, second) b = Unsqueeze(own, third) same = Equal(a, b)
        f = Cast<to=1>(same) both = Mul(f, lower) bias = Log(both)""",
    ),
    "of padding": ("int64[N,T] attention_mask", CAUSAL + " bias = Log(lower)"),
}


def decoder(mask, positions="Identity(position_ids)"):
    """One layer of attention."""
    declared, bias = MASKS[mask]
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        g (int64[N,T] input_ids, int64[N,T] position_ids {declared and ", " + declared})
            => (float[N,T,9] logits)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] second = {{1}}, int64[1] third = {{2}}> {{
            {bias}
            real = GreaterOrEqual(input_ids, zero) each = Cast<to=7>(real) places = {positions}
            e = Gather(table, input_ids) p = Gather(steps, places) h = Add(e, p)
            k = Transpose<perm=[0, 2, 1]>(h) scores = MatMul(h, k) masked = Add(scores, bias)
            w = Softmax(masked) mixed = MatMul(w, h) logits = MatMul(mixed, head)
        }}""")
    random = np.random.default_rng(1)
    for name, shape in {"table": (9, 4), "steps": (20, 4), "head": (4, 9)}.items():
        values = random.normal(size=shape).astype(np.float32) / 2
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def language_trainer(*arguments):
    return trainer(model=decoder(*arguments), loss="causal_lm", optimizer=optim.SGD(0.5))


@pytest.mark.parametrize("mask", ["additive", "boolean", "from positions"])
def test_packing_gives_the_weights_that_padding_gives(mask):
    packed, padded = language_trainer(mask), language_trainer("of padding")
    [ours] = packed.fit(RECORDS, batch_size=8, packing=True, max_length=16)
    [theirs] = padded.fit(RECORDS, batch_size=8, group_by_length=False)
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-5)
    assert_same(packed.parameters, padded.parameters, 1e-5)
    assert packed.evaluate(RECORDS) == pytest.approx(padded.evaluate(RECORDS), rel=1e-5)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (["of padding"], "attend to the example before"),
        (["additive", "CumSum(each, one)"], "positions do not start again"),
    ],
)
def test_packing_is_refused_where_it_would_change_the_result(model, reason):
    made = language_trainer(*model)
    with pytest.raises(OrtgradError, match=reason):
        made.fit(RECORDS, packing=True)
    assert len(made.fit(RECORDS)) == 1


def test_a_run_on_grouped_batches_resumes(tmp_path):
    path, saved = save_lines(tmp_path / "a.jsonl", RECORDS), tmp_path / "run"
    unbroken, first, second = (language_trainer("of padding") for _ in range(3))
    unbroken.fit(path, 2, 2)
    first.fit(path, 2, 2, max_steps=3, checkpoint=saved)
    second.load_checkpoint(saved)
    second.fit(path, 2, 2)
    assert_same(second.parameters, unbroken.parameters)


def test_an_epoch_that_goes_on_with_another_batch_size_uses_each_example_once(monkeypatch):
    records = [{"input_ids": [1] * length} for length in [*range(2, 18)] * 4]
    made, lengths = language_trainer("of padding"), []
    compute = made._stepper.compute

    def counting(arrays, **options):
        lengths.extend(arrays["attention_mask"].sum(1))
        compute(arrays, **options)

    monkeypatch.setattr(made._stepper, "compute", counting)
    made.fit(records, 1, 4, max_steps=2)
    made.fit(records, 1, 3)
    assert sorted(lengths) == sorted([*range(2, 18)] * 4)


def test_a_run_whose_answers_are_all_cut_off_is_refused(tmp_path):
    text = "g (int64[N,T] input_ids) => (float[N,T,320] logits) { logits = Gather(w, input_ids) }"
    made = trainer(parse(text, w=normal(320, 320)), "causal_lm")
    chats = [{"messages": chat("a a a a a a a a a", "b")}] * 4
    with pytest.raises(OrtgradError, match=r"nothing to learn.*max_length \(6\)"):
        made.fit(chats, tokenizer=save_folder(tmp_path), max_length=6)
    assert made.steps == 0


def test_the_preview_from_a_trainer_and_the_command_line(tmp_path, capsys):
    path, folder = save_lines(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}]), tmp_path
    shown = language_trainer("of padding").preview(path, tokenizer=save_folder(folder))
    command = ["preview", str(folder), "--data", str(path)]
    assert main(command) == 0
    assert capsys.readouterr().out == f"{shown}\n" and "⟦b<|eot|>⟧" in str(shown)
    assert main([*command, "--json"]) == 0
    assert sum(json.loads(capsys.readouterr().out)["counts"]) == 2


@pytest.mark.slow
def test_a_float16_file_keeps_the_gradient_of_a_mean_over_many_tokens():
    import torch

    rng = np.random.default_rng(0)
    sizes = {"table": ((32, 16), 1.0), "up": ((16, 16), 0.3), "head": ((16, 32), 2e-4)}
    weights = {n: rng.normal(0, size, shape).astype("f2") for n, (shape, size) in sizes.items()}
    model = parse(
        """g (int64[N, T] input_ids) => (float16[N, T, 32] logits) {
            e = Gather(table, input_ids)  m = MatMul(e, up)  wide = Cast<to = 1>(m)
            bent = Sin(wide)  h = Cast<to = 10>(bent)  logits = MatMul(h, head) }""",
        **weights,
    )
    ids = np.tile(np.arange(32), (8, 32))
    with trainer(model, "causal_lm", train="up") as made:
        found = made.gradients({"input_ids": ids, "target": ids})["up"]
    table, up, head = (torch.tensor(x, dtype=torch.float64) for x in weights.values())
    logits = torch.sin(table[ids] @ up.requires_grad_()) @ head
    torch.nn.functional.cross_entropy(logits[:, :-1].mT, torch.tensor(ids[:, 1:])).backward()
    assert np.linalg.norm(found - up.grad.numpy()) < 5e-3 * up.grad.norm()
