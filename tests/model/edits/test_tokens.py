"""New tokens: the tokenizer, the configs and the matrices grow, and only the new rows train."""

import json

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from models import families
from ortgrad import LoRA, OrtgradError, optim
from ortgrad.cli import main
from tests.graphs import normal, parse
from tests.trainer.common import assert_same, plain_session, stored, trainer

WORDS = ["<pad>", "a", "b", "c", "d"]
NEW = ["<x>", "<y>"]
ROWS = [{"text": "a <x> b <y> c"}]
LAST_LAYERS = {
    "tied": "turned = Transpose(table) logits = MatMul(h, turned)",
    "copy": "logits = MatMul(h, copy)",
    "own": "y = MatMul(h, own) logits = Add(y, bias)",
}


def folder_of(kind, rows, path):
    table = normal(rows, 4)
    weights = {"table": table, "up": normal(4, 4, seed=1), "copy": table.T}
    weights |= {"own": normal(4, rows, seed=2), "bias": normal(rows, seed=3)}
    body = f"e = Gather(table, input_ids) m = MatMul(e, up) h = Tanh(m) {LAST_LAYERS[kind]}"
    signature = f"m (int64[n,t] input_ids) => (float[n,t,{rows}] logits)"
    model = parse(f"{signature} {{ {body} }}", **{n: x for n, x in weights.items() if n in body})
    path.mkdir()
    onnx.save(model, path / "model.onnx")
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "config.json").write_text(json.dumps({"vocab_size": rows}))
    return path


def opened(model, lora, **options):
    return trainer(model, "causal_lm", optim.SGD(0.5), lora=lora, kernels="portable", **options)


@pytest.mark.parametrize("rows", [5, 6, 9], ids=["no spare", "one spare", "enough spare"])
@pytest.mark.parametrize("kind", LAST_LAYERS)
def test_only_the_new_rows_train_and_the_export_has_them(kind, rows, tmp_path):
    base = folder_of(kind, rows, tmp_path / "base")
    before, size = stored(base / "model.onnx"), max(rows, 7)
    made = opened(base, LoRA(1), new_tokens=NEW)
    assert len(made.parameters) == (4 if kind == "own" else 3)
    made.export(tmp_path / "start")
    start = stored(tmp_path / "start" / "model.onnx")["table"]
    np.testing.assert_allclose(start[5:7], 2 * [before["table"][:5].mean(0)], atol=1e-6)

    made.fit(ROWS, 2)
    made.export(tuned := tmp_path / "tuned")
    after, ids = stored(tuned / "model.onnx"), {"input_ids": np.array([[1, 5, 2, 6]])}
    assert after.keys() == before.keys()
    assert np.flatnonzero((after["table"] != start).any(1)).tolist() == [5, 6]
    assert json.loads((tuned / "config.json").read_text()) == {"vocab_size": size}
    assert Tokenizer.from_file(str(tuned / "tokenizer.json")).encode("a<y>").ids == [1, 6]
    onnx.checker.check_model(tuned / "model.onnx", full_check=True)
    (logits,) = plain_session(tuned / "model.onnx").run(None, ids)
    np.testing.assert_allclose(logits, made.predict(ids)["logits"], atol=1e-5)


@pytest.mark.parametrize("weight", ["embed_tokens.weight", "lm_head.weight"])
def test_tied_layers_are_told_apart_whichever_named_their_weight(weight, tmp_path):
    model = onnx.load(folder_of("tied", 5, tmp_path / "base") / "model.onnx")
    next(x for x in model.graph.initializer if x.name == "table").name = weight
    lookup, *_, turn, head = model.graph.node
    lookup.input[0] = turn.input[0] = weight
    lookup.name, head.name = "/embed_tokens/Gather", "/lm_head/MatMul"
    made = opened(model, LoRA(1, targets="lm_head", trainable_token_indices=[2]))
    assert {*made.parameters} == {"embed_tokens.token_rows", "lm_head.lora_A", "lm_head.lora_B"}


def test_checkpoints_and_adapters_carry_them(tmp_path):
    base = folder_of("tied", 5, tmp_path / "base")
    made, resumed = (opened(base, LoRA(1), new_tokens=NEW) for _ in range(2))
    made.fit(ROWS, 2, checkpoint=tmp_path / "state")
    resumed.load_checkpoint(tmp_path / "state")
    assert_same(resumed.parameters, made.parameters)
    made.export_adapter(tmp_path / "adapter")
    assert opened(base, tmp_path / "adapter").evaluate(ROWS) == made.evaluate(ROWS)
    more = opened(base, tmp_path / "adapter", new_tokens="<z>").parameters["table.token_rows"]
    np.testing.assert_array_equal(more[:-1], made.parameters["table.token_rows"])


def test_without_lora_the_matrix_itself_grows_and_known_tokens_keep_their_rows(tmp_path):
    base = folder_of("copy", 5, tmp_path / "base")
    table, found = stored(base / "model.onnx")["table"], opened(base, None, new_tokens=["b", "<x>"])
    assert found.parameters.keys() == {"table", "up"}
    np.testing.assert_allclose(found.parameters["table"], [*table, table.mean(0)], atol=1e-6)


@pytest.mark.parametrize(
    ("lora", "new_tokens", "message"),
    [
        ({}, ["<x>", ""], "a list of texts"),
        ({"trainable_token_indices": [5]}, (), "has 5 rows"),
        ({"trainable_token_indices": [1, 1]}, (), "different token ids"),
        ({"trainable_token_indices": {"up": [1]}}, (), "no embedding"),
        ({"modules_to_save": "head"}, (), "names no module"),
        ({"rank_pattern": {"*up": 2}}, (), "no regular expression"),
        ({"rank_pattern": {"down": 2}}, (), "no adapted layer"),
        ({"alpha_pattern": {"up": 0}}, (), "alpha_pattern"),
    ],
)
def test_mistakes_are_named(lora, new_tokens, message, tmp_path):
    with pytest.raises(OrtgradError, match=message):
        opened(folder_of("tied", 5, tmp_path / "base"), LoRA(1, **lora), new_tokens=new_tokens)


def test_a_tokenizer_that_lacks_them_is_refused(tmp_path):
    base = folder_of("tied", 5, tmp_path / "base")
    with pytest.raises(OrtgradError, match="lacks the new token"):
        opened(base, LoRA(1), new_tokens=NEW).fit(ROWS, tokenizer=base)
    with pytest.raises(OrtgradError, match="as a folder"):
        opened(onnx.load(base / "model.onnx"), LoRA(1), new_tokens=NEW)


@pytest.mark.slow
def test_the_command_teaches_a_4_bit_model_to_say_them(built, tmp_path):
    folder, _ = built("llama3", "cpu-int4")
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": "7 8 <x> <y>"}))
    options = "--lora 2 --new-token <x> --new-token <y> --lr 0.05 --epochs 30 --threads 1".split()
    files = [folder, "--data", tmp_path / "data.jsonl", "-o", tuned := tmp_path / "tuned"]
    assert main(["train", *map(str, files), *options]) == 0
    assert genai_continues(tuned, [7, 8], 2) == [families.VOCABULARY, families.VOCABULARY + 1]


def genai_continues(folder, ids, count):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(do_sample=False, max_length=len(ids) + count)
    generator = genai.Generator(model, settings)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(ids) :].tolist()
