"""Words with labels, source and target texts, and audio."""

import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from ortgrad import OrtgradError
from ortgrad.data import Field, find_classes
from tests.data.common import IDS, LABEL, read, save_tokenizer

TOKENS = Field("target", np.int64, (None, None), valid=range(8), ignore_index=-100, target=True)
DECODER = replace(IDS, name="decoder_input_ids")
WAVE = Field("input_values", np.float32, (None, None))
MASK = Field("attention_mask", np.int64, (None, None))


def lines(folder, *records, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "data.jsonl"


def lists(path, fields, **options):
    return {name: array.tolist() for name, array in read(path, fields, **options)[0].items()}


TAGGED = (
    {"id": "1", "tokens": ["very", "good-film", "bad"], "ner_tags": ["O", "B-X", "I-X"]},
    {"id": "2", "tokens": ["\t", "film"], "ner_tags": ["O", "B-X"]},
)


def test_a_words_first_token_has_its_label(tmp_path):
    path, tokenizer = lines(tmp_path, *TAGGED), save_tokenizer(tmp_path)
    assert lists(path, [IDS, TOKENS], tokenizer=tokenizer) == {
        "input_ids": [[2, 6, 4, 0, 7, 5, 3], [2, 7, 3, 1, 1, 1, 1]],
        "target": [[-100, 2, 0, -100, -100, 1, -100], [-100, 0, *[-100] * 5]],
    }
    cut = lists(path, [IDS, TOKENS], tokenizer=tokenizer, max_length=4)
    assert cut["target"] == [[-100, 2, 0, -100], [-100, 0, -100, -100]]
    assert find_classes(path) == ["B-X", "I-X", "O"]


def test_words_keep_the_space_that_a_byte_level_tokenizer_expects(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "Ġ": 2, "Ġa": 3}, [("Ġ", "a")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 5), ("<s>", 4))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    path = lines(tmp_path, {"words": ["ab", "a", "b"], "labels": [5, 6, 7]})
    assert lists(path, [IDS, TOKENS], tokenizer=str(tmp_path)) == {
        "input_ids": [[4, 0, 1, 3, 2, 1, 5]],
        "target": [[-100, 5, -100, 6, 7, -100, -100]],  # a lone space is the first token of "b"
    }


def test_tags_keep_the_order_that_the_model_was_published_with(tmp_path):
    path = lines(tmp_path, *TAGGED, config={"id2label": {"0": "O", "1": "B-X", "2": "I-X"}})
    fields = [IDS, replace(TOKENS, valid=range(3))]
    assert read(path, fields, tokenizer=save_tokenizer(tmp_path))[1].classes == ("O", "B-X", "I-X")


@pytest.mark.parametrize(
    ("record", "target", "message"),
    [
        ({"tokens": ["good"], "ner_tags": ["O", "O"]}, TOKENS, "1 words and 2 labels in line 2"),
        ({"tokens": "good", "ner_tags": ["O"]}, TOKENS, "line 2 .* Give a list"),
        (TAGGED[1], LABEL, "--pooling none"),
    ],
)
def test_bad_words_are_refused(tmp_path, record, target, message):
    with pytest.raises(OrtgradError, match=message):
        read(lines(tmp_path, TAGGED[0], record), [IDS, target], tokenizer=save_tokenizer(tmp_path))


@pytest.mark.parametrize(
    ("start", "options", "sequence"),
    [
        (1, {}, [1, 2, 5, 7, 3]),
        (2, {}, [2, 5, 7, 3]),  # the tokenizer adds it already, as Whisper's does
        (1, {"decoder_start": "very good"}, [6, 4, 5, 7, 3]),
    ],
)
def test_the_decoder_reads_the_target_one_place_later(tmp_path, start, options, sequence):
    records = {"source": "good", "target": "bad film"}, {"source": "film film", "target": "bad"}
    path = lines(tmp_path, *records, config={"decoder_start_token_id": start})
    options |= {"tokenizer": save_tokenizer(tmp_path), "source_prefix": "very "}
    assert lists(path, [IDS, DECODER, TOKENS], **options) == {
        "input_ids": [[2, 6, 4, 3, 1], [2, 6, 7, 7, 3]],
        "decoder_input_ids": [sequence[:-1], [*sequence[:-2], 3]],
        "target": [sequence[1:], [*sequence[1:-2], 3, -100]],
    }


def test_a_decoder_without_a_start_is_refused(tmp_path):
    path = lines(tmp_path, {"text": "good", "summary": "bad"})
    with pytest.raises(OrtgradError, match="decoder_start"):
        read(path, [IDS, DECODER, TOKENS], tokenizer=save_tokenizer(tmp_path))


def tone(rate, seconds=0.1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def test_audio_is_mixed_resampled_and_padded_and_its_transcript_is_spelled(tmp_path, caplog):
    soundfile.write(tmp_path / "a.flac", np.outer(tone(44100), [1.5, 0.5]), 44100)
    soundfile.write(tmp_path / "b.wav", tone(8000, 0.05), 8000)
    records = {"audio": "a.flac", "text": "ab , ba"}, {"audio": "b.wav", "text": "B"}
    path = lines(tmp_path, *records, vocab={"<pad>": 0, "|": 1, "A": 2, "B": 3})
    batch, _ = read(path, [WAVE, MASK, TOKENS], tokenizer=str(tmp_path), sampling_rate=16000)
    expected = [tone(16000), np.pad(tone(16000, 0.05), (0, 800))]
    inside = np.r_[150:650, 800:1450]  # a resampler rings where a tone starts and stops
    np.testing.assert_allclose(
        batch["input_values"][:, inside], np.take(expected, inside, 1), atol=1e-4
    )
    assert batch["attention_mask"].sum(1).tolist() == [1600, 800]
    assert batch["target"].tolist() == [[2, 3, 1, 3, 2], [3, *[-100] * 4]]
    assert 'not in the vocabulary: ","' in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Wav2Vec2", "Whisper"])
def test_features_are_those_of_transformers(tmp_path, name):
    import transformers

    extractor = getattr(transformers, f"{name}FeatureExtractor")()
    extractor.save_pretrained(tmp_path)
    wave = (tone(16000, 1) + np.random.default_rng(0).normal(0.1, 0.01, 16000)).astype("f")
    soundfile.write(tmp_path / "a.wav", wave, 16000, "FLOAT")
    expected = extractor(wave, sampling_rate=16000, return_tensors="np")
    expected = expected[extractor.model_input_names[0]]
    fields = [Field("x", np.float32, (None,) * expected.ndim), LABEL]
    path = lines(tmp_path, {"file_name": "a.wav", "label": "tone"})
    batch, options = read(path, fields, preprocessor=str(tmp_path))
    np.testing.assert_allclose(batch["x"], expected, atol=1e-4)
    assert options.classes == ("tone",)


@pytest.mark.parametrize(
    ("name", "message"),
    [("long.wav", "longer than"), ("missing.wav", "missing.wav"), ("text.wav", "Give a WAV")],
)
def test_bad_audio_is_refused_when_it_is_opened(tmp_path, name, message):
    soundfile.write(tmp_path / "long.wav", tone(16000), 16000)
    (tmp_path / "text.wav").write_text("no sound")
    path = lines(tmp_path, {"audio": name, "text": "good"})
    with pytest.raises(OrtgradError, match=message):
        read(
            path,
            [replace(WAVE, shape=(None, 800)), TOKENS],
            tokenizer=save_tokenizer(tmp_path),
            sampling_rate=16000,
        )
