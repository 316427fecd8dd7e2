"""Optimum's layouts, against Transformers' own `generate`."""

import json
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

import ortgrad
from models import optimum
from models.zoo import ARCHITECTURES
from tests.examples.test_jobs import fresh, recordings, transformers
from tests.generation.test_text import RUNNING
from tests.serving.models import lines, put

pytestmark = pytest.mark.slow

SIZE, END = 40, 2
PROMPTS = ["7 8 9 10 11 12 13", "5", "30 4 21", "9 9 17", "22 6"]


def write_tokenizer(folder):
    """A token's text is its number."""
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(SIZE)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def lively(network):
    """With larger weights a random network's text depends on its context, and soon ends."""
    with torch.no_grad():
        for name, weight in network.eval().named_parameters():
            weight *= 6 if weight.ndim == 2 and "positions" not in name else 1
    return network


def written(network, start, **options):
    tokens = transformers.GenerationMixin.generate(network, max_new_tokens=12, **options)
    tokens = tokens[0, start:].tolist()
    return " ".join(map(str, tokens[:-1] if tokens[-1] in options["eos_token_id"] else tokens))


def as_ids(prompt):
    ids = torch.tensor([[*map(int, prompt.split())]])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    network = lively(fresh("LlamaForCausalLM", vocab_size=SIZE, num_hidden_layers=2, **sizes))
    optimum.export_decoder(network, folder := tmp_path_factory.mktemp("llama"))
    write_tokenizer(folder)
    return network, folder


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("decoder_model_merged", {}),
        ("decoder_model", {}),
        ("decoder_with_past_model", {"repetition_penalty": 1.5, "min_new_tokens": 4}),
        ("decoder_with_past_model", {"no_repeat_ngram_size": 2, "forced_eos_token_id": END}),
        ("decoder_with_past_model", {"bad_words_ids": [[n, n + 1] for n in range(39)] + [[3]]}),
    ],
)
def test_a_batch_of_prompts_gives_the_text_of_each_alone(llama, file, settings, tmp_path):
    network, source = llama
    settings = {"eos_token_id": [END, 11, 25], **settings}
    put("m/generation_config.json", settings)
    shutil.copy(source / f"{file}.onnx", "m/model.onnx")
    shutil.copy(source / "tokenizer.json", "m")
    wanted = [written(network, len(x.split()), **as_ids(x), **settings) for x in PROMPTS]
    assert len({len(text.split()) for text in wanted}) > 1
    assert ortgrad.generate("m", PROMPTS, 12, **RUNNING) == wanted


def test_t5_writes_and_is_judged(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    tokens = {"vocab_size": SIZE, "decoder_start_token_id": 0, "eos_token_id": END}
    network = fresh("T5ForConditionalGeneration", **sizes, **tokens).eval()
    network.decoder.embed_tokens = torch.nn.Embedding(SIZE, 16)  # tied, it would repeat its input
    optimum.export_seq2seq(network, tmp_path)
    write_tokenizer(tmp_path)
    wanted = [written(network, 1, **as_ids(x), eos_token_id=[END]) for x in PROMPTS]
    assert len({*wanted}) > 1
    assert ortgrad.generate(tmp_path, PROMPTS, 12, batch_size=3, **RUNNING) == wanted

    data = lines({"source": x, "target": wanted[0]} for x in PROMPTS)
    (tmp_path / "decoder_model_merged.onnx").unlink()  # and so the cache
    found = ortgrad.predict(tmp_path, data, max_new_tokens=12, **RUNNING)
    assert found == [{"input": x, "text": y} for x, y in zip(PROMPTS, wanted, strict=True)]
    judged = ortgrad.evaluate(tmp_path, data, metrics=["exact_match"], max_new_tokens=12, **RUNNING)
    assert judged["exact_match"] == np.mean([text == wanted[0] for text in wanted])


def test_whisper_starts_as_it_is_told_and_suppresses_tokens(tmp_path):
    config = ARCHITECTURES["whisper"].config | {"max_source_positions": 50, "vocab_size": SIZE}
    del config["inputs"]
    network = lively(fresh(**config))
    optimum.export_seq2seq(network, tmp_path)
    write_tokenizer(tmp_path)
    batch = recordings(tmp_path, transformers.WhisperFeatureExtractor(8, chunk_length=1))
    start = {"decoder_input_ids": torch.tensor([[1, 5, 6]])}
    each = [{"input_features": x[None], **start} for x in batch["input_features"]]
    first, *later = map(int, written(network, 3, **each[0], eos_token_id=[END]).split())
    settings = {"eos_token_id": [END], "begin_suppress_tokens": [first]}
    settings["suppress_tokens"] = later[-1:]
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))

    writer = ortgrad.TextGenerator(tmp_path, decoder_start="1 5 6", **RUNNING)
    wanted, sampling = [written(network, 3, **x, **settings) for x in each], ortgrad.Sampling(12)
    assert writer(["0.wav", "1.wav", "2.wav"], sampling) == wanted
    assert writer({"input_features": batch["input_features"].numpy()}, sampling) == wanted
    assert "".join(writer.stream("1.wav", sampling)) == wanted[1]
