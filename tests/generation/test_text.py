"""Prompts, stops, sampling, streaming and metrics, on a model whose text is known."""

import io
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ortgrad
from ortgrad import LoRA, OrtgradError, Sampling, TextGenerator, losses, metrics, optim
from ortgrad.cli import main
from tests.generation.models import BOT, EOS, TURN, chains, chat, folder, ids
from tests.graphs import parse
from tests.serving.models import lines, per_text, text_folder
from tests.trainer.common import trainer

RUNNING = {"threads": 1, "device": "cpu", "kernels": "portable"}
generate = partial(ortgrad.generate, **RUNNING)
evaluate = partial(ortgrad.evaluate, **RUNNING)
TABLE = chains("<bot>ab c<turn>xyz", "1231", "é→\n\x1b")


def test_text_stops_at_the_end_of_a_turn_a_stop_token_a_count_and_the_context():
    model = folder(TABLE)
    assert generate(model, [chat("hi"), "x", "1", "1" * 38], 4) == ["ab c", "yz", "2312", "23"]
    assert generate(model, chat("hi")) == generate(model, [{"prompt": chat("hi")}]) == ["ab c"]
    assert generate(model, "a", stop_tokens=["c"]) == ["b "]
    assert generate(folder(TABLE, eos_token_id=[EOS, *ids("z")]), "x") == ["y"]
    assert generate(model, []) == []


@pytest.mark.parametrize(
    "inputs",
    ["int32[N, T] input_ids", "int64[2, 6] input_ids, float[2, 1, 6, 6] attention_mask"],
)
def test_a_file_without_a_cache_recomputes(inputs):
    found = generate(folder(TABLE, inputs), ["x", "a", "?", "111"], 4, batch_size=3)
    assert found == ["yz", "b c", "", "2312" if "N" in inputs else "231"]


def test_tokens_come_with_their_stop_and_equal_prompts_are_sampled_apart():
    generation = trainer(folder(TABLE), "causal_lm", kernels="portable")._generation
    tokens = generation.generator(generation.codec())
    assert tokens([[BOT], ids("y")], Sampling(), 0) == [[*ids("ab c"), TURN], [*ids("z"), EOS]]
    hot = Sampling(5, temperature=9)
    a, b, c = tokens([[BOT], [BOT], ids("xy")], hot, 3)
    assert a != b
    assert tokens([ids("xy"), [BOT]], hot, 3) == [c, a] != tokens([ids("xy"), [BOT]], hot, 4)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.69}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_p": 0.71}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(options, weights):
    rng, logits = np.random.default_rng(0), np.log([1, 4, 2, 3], dtype="f")
    choose = Sampling(**options).choose
    shares = np.bincount([choose(logits, rng) for _ in range(2000)], minlength=4) / 2000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.035)
    assert (shares > 0).tolist() == [weight > 0 for weight in weights]


def test_a_seed_repeats_a_sample_and_calls_without_one_differ():
    writer, hot = TextGenerator(folder(TABLE), **RUNNING), Sampling(8, 9)
    assert writer("a", hot, 1) == writer("a", hot, 1) == ["".join(writer.stream("a", hot, 1))]
    assert writer("a", hot) != writer("a", hot)


def test_a_stream_has_whole_characters():
    writer = TextGenerator(folder(chains("qé→z")), **RUNNING)
    assert list(writer.stream("q")) == ["é", "→", "z"]
    assert list(writer.stream("q", Sampling(3))) == ["é", "\N{REPLACEMENT CHARACTER}"]


def test_the_trainer_writes_with_its_current_weights_and_an_adapter_does_too():
    made = trainer(folder(TABLE), "causal_lm", optim.Adam(0.3), lora=LoRA(4), kernels="portable")
    assert made.generate([chat("hi")]) == ["ab c"]
    made.fit([{"messages": chat("hi", "ya")}], 30)
    assert made.generate([chat("hi")]) == ["ya"]
    made.export_adapter("adapter")
    assert generate("m", [chat("hi")], lora="adapter") == ["ya"]


def test_the_moving_average_writes():
    made = trainer(folder(TABLE), "causal_lm", ema=0.999, kernels="portable")
    made._state.write({"table": chains("aZ")})
    assert made.generate("a") == ["b c"]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("", {}, "0 tokens"),
        ("a" * 40, {}, "40 tokens"),
        ([3], {}, "Give a text"),
        (["\ud800"], {}, "Unicode"),
        ([chat("hi", "no")], {}, "ends with the assistant"),
        ([[{"content": "hi"}]], {}, "no role"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"top_k": 1.5}, "top_k"),
        ("a", {"seed": -1}, "seed"),
        ("a", {"batch_size": 0}, "batch_size"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens"),
        ("a", {"max_length": 2}, "no effect"),
        ("a", {"num_beams": 2}, "num_beams"),
    ],
)
def test_bad_input_is_refused(prompts, options, message):
    with pytest.raises(OrtgradError, match=message):
        generate(folder(TABLE), prompts, **options)


def test_models_that_cannot_write_are_refused():
    with pytest.raises(OrtgradError, match="not finite"):
        generate(folder(TABLE * np.nan), "a")
    with pytest.raises(OrtgradError, match="repetition_penalty"):
        generate(folder(TABLE, repetition_penalty=0), "a")
    with pytest.raises(OrtgradError, match="cannot generate"):
        generate(text_folder(per_text(np.ones((13, 3)))), "ada")
    with pytest.raises(OrtgradError, match="Give a language model"):
        generate(parse("g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }"), "a")


ANSWERS = [{"prompt": "x", "completion": "yz"}, {"prompt": "??a", "completion": "B d e"}]


def lengths(predictions, references):
    return [len(text) for text in predictions]


def test_evaluation_judges_by_generation():
    names = ["exact_match", "wer", "normalized_wer", "cer", metrics.CustomText(lengths)]
    found = evaluate(folder(TABLE), lines(ANSWERS), metrics=names)
    wanted = {"exact_match": 1 / 2, "wer": 3 / 4, "normalized_wer": 2 / 4, "cer": 4 / 7}
    assert found == pytest.approx(dict(found) | wanted | {"lengths": 2.5})
    assert evaluate("m", ANSWERS, metrics=names, max_new_tokens=1)["lengths"] == 1


@pytest.mark.parametrize("packing", [False, True])
def test_the_last_answer_of_a_chat_is_judged_in_validation(packing):
    chats = [chat("hi", "ab c"), chat("hi", "no", "and?", "ab c"), chat("a", "b"), chat("b", "a")]
    rows, seen = [{"messages": messages} for messages in chats], []
    noting = metrics.CustomText(lambda _, references: seen.extend(references) or 0)
    model = folder(TABLE, "int64[N, T] input_ids, int64[N, T] position_ids")
    made = trainer(model, "causal_lm", metrics=["exact_match", noting], kernels="portable")
    (report,) = made.fit(rows, validation=rows, monitor="exact_match", packing=packing)
    assert report.validation["exact_match"] == 0.5
    assert sorted(seen) == ["a", "ab c", "ab c", "b"]


def test_under_dpo_the_chosen_answer_is_the_reference():
    pairs = [{"prompt": x, "chosen": "yz", "rejected": "b c"} for x in "xxa"]
    made = trainer(folder(TABLE), "dpo", lora=LoRA(2), metrics=["exact_match"], kernels="portable")
    assert made.evaluate(pairs)["exact_match"] == 2 / 3
    made.export("tuned")
    assert ortgrad.predict("tuned", ["x"], **RUNNING)[0]["text"] == "yz"


def test_metrics_of_texts_need_prompts_and_numbers():
    with pytest.raises(OrtgradError, match="plain text"):
        evaluate(folder(TABLE), [{"text": "abc"}], metrics=["wer"])
    with pytest.raises(OrtgradError, match="Return a number"):
        evaluate("m", ANSWERS, metrics=[metrics.CustomText(lambda texts, _: texts)])
    with pytest.raises(OrtgradError, match="judges by generation"):
        evaluate("m", ANSWERS, max_new_tokens=3)
    with pytest.raises(OrtgradError, match="needs an answer"):
        trainer(metrics=["exact_match"])


def test_ctc_has_a_word_error_rate():
    model = parse(
        "g (float[N, T, 4] x) => (float[N, T, 4] y) { y = MatMul(x, w) }", w=np.eye(4, dtype="f")
    )
    data = {"x": np.eye(4, dtype="f")[[[0, 3, 0, 2, 1, 2, 0]]], "target": [[0, 0, 2, 0, 2, 0]]}
    made = trainer(model, losses.CTC(blank=3), metrics=["wer"], kernels="portable")
    assert made.evaluate(data)["wer"] == 1 / 6  # with no vocabulary, each token is a word


def test_predict_answers_the_prompts_of_data():
    predict = partial(ortgrad.predict, folder(TABLE), **RUNNING)
    assert predict(["x", "a"]) == [{"input": "x", "text": "yz"}, {"input": "a", "text": "b c"}]
    assert [x["text"] for x in predict(lines(ANSWERS), max_new_tokens=2)] == ["yz", "b "]
    for messages in chat("hi"), chat("hi", "no"):
        assert [x["text"] for x in predict([{"messages": messages}])] == ["ab c"]


def test_the_commands(capsys, monkeypatch):
    def run(*words):
        status = main([*words, "--threads", "1", "--kernels", "portable"])
        return status, capsys.readouterr().out

    assert run("generate", folder(TABLE), "hi", "--system", "be brief") == (0, "ab c\n")
    assert run("generate", "m", "é", "--raw") == (0, "→\n\\x1b\n")
    assert run("generate", "m", "hi", "--raw", "--system", "no")[0] == 2
    monkeypatch.setattr("sys.stdin", io.StringIO("1\n"))
    found = run("generate", "m", "-", "--raw", "--json", "--max-new-tokens", "2")[1]
    assert json.loads(found) == {"input": "1", "text": "23"}

    Path("my.py").write_text("def short(texts, _): return [len(x) < 3 for x in texts]")
    judging = "evaluate", "m", "--data", lines(ANSWERS), "--json", "--metric", "exact_match"
    found = json.loads(run(*judging, "--text-metric", "my.py:short")[1])
    assert (found["exact_match"], found["short"]) == (0.5, 0.5)
    assert run(*judging, "--text-metric", "my.py:long")[0] == 2


def test_a_metric_generates_from_the_prompt_as_it_is_served(tmp_path):
    """Before an answer, this tokenizer splits the blank line that ends the generation prompt."""
    from ortgrad.generation import Codec
    from ortgrad.settings import Settings, with_options
    from tests.data.text.common import save_folder

    folder = save_folder(tmp_path / "llama", "llama")
    codec = Codec(with_options(Settings(), {"tokenizer": folder}))
    served, whole = codec.encode(["a dog\n\n", "a dog\n\na"])
    assert whole[:-1] != served == codec.as_served(whole[:-1]) == codec.as_served(served)
