import io
import tracemalloc
from dataclasses import asdict, replace

import numpy as np
import pytest
import soundfile

from ortgrad import OrtgradError
from ortgrad.data import Field
from ortgrad.data.media import sound
from ortgrad.settings.audio import AudioSettings
from tests.data.media.common import as_json, read_as

WAVE = Field("input_values", np.float32, (None, None))
MASK = Field("attention_mask", np.int64, (None, None))
PLAIN = {"sampling_rate": 16000}


def tone(rate, seconds=0.1, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def decoded(*waves, rate=16000):
    return [{"audio": {"array": wave, "sampling_rate": rate}} for wave in waves]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Wav2Vec2", {}),
        ("Wav2Vec2", {"do_normalize": False, "padding_side": "left", "padding_value": 0.25}),
        ("Wav2Vec2", {"sampling_rate": 8000, "padding_value": -1}),
        ("Whisper", {}),
        ("Whisper", {"feature_size": 20, "n_fft": 256, "hop_length": 100, "chunk_length": 1}),
        ("Whisper", {"chunk_length": 1, "padding_value": 0.1, "padding_side": "left"}),
    ],
)
@pytest.mark.parametrize("options", [{}, {"sampling_rate": 22050}])
def test_features_are_those_of_the_written_config(name, config, options):
    import transformers

    config = config | {"feature_extractor_type": f"{name}FeatureExtractor"}
    rate = options.get("sampling_rate") or config.get("sampling_rate", 16000)
    rng = np.random.default_rng(0)
    waves = [
        (tone(rate, x) + rng.normal(0.1, 0.01, round(rate * x))).astype("f") for x in (0.8, 0.33)
    ]
    fields = [replace(WAVE, shape=(None,) * (2 + (name == "Whisper"))), MASK]
    batch, used = read_as(config, decoded(*waves, rate=rate), fields, **options)
    written = as_json(used.audio.written(config))
    assert options or written == config
    assert AudioSettings.of(written) == AudioSettings(**as_json(asdict(used.audio))) == used.audio

    extractor = getattr(transformers, written["feature_extractor_type"]).from_dict(written)
    padding = "max_length" if name == "Whisper" else "longest"
    expected = extractor(waves, sampling_rate=rate, padding=padding, return_attention_mask=True)
    np.testing.assert_allclose(
        batch[WAVE.name], expected[extractor.model_input_names[0]], atol=1e-4
    )
    np.testing.assert_array_equal(batch[MASK.name], expected[MASK.name])


def test_a_recording_is_the_same_however_a_record_holds_it(tmp_path):
    stereo = np.outer(tone(44100) + tone(44100, hertz=12000), [0.75, 0.25])
    soundfile.write(path := tmp_path / "a.wav", stereo, 44100, "FLOAT")
    values = [path, str(path), path.read_bytes(), {"bytes": None, "path": str(path)}]
    values += [{"bytes": path.read_bytes(), "path": "gone.wav"}]
    values += [{"array": x, "sampling_rate": 44100} for x in (stereo, stereo.T, [*stereo.mean(1)])]
    for value in values:
        [wave] = read_as(PLAIN, [{"audio": value}], [WAVE])[0][WAVE.name]
        np.testing.assert_allclose(wave[100:-100], tone(16000)[100:-100] / 2, atol=1e-4)


def test_a_bare_model_needs_a_rate_and_its_export_has_it():
    with pytest.raises(OrtgradError, match="Give sampling_rate"):
        read_as({}, decoded(tone(8000)), [WAVE])
    _, used = read_as({}, decoded(tone(8000)), [WAVE], sampling_rate=8000)
    assert AudioSettings.of(used.audio.written({})) == AudioSettings(8000)


def test_an_old_config_has_its_class_from_the_model():
    assert AudioSettings.of(PLAIN, {"model_type": "hubert"}).normalize
    assert AudioSettings.of(PLAIN, {"model_type": "whisper"}).mel_bands == 80


@pytest.mark.parametrize(
    "change",
    [
        {"feature_extractor_type": "ASTFeatureExtractor"},
        {"feature_extractor_type": ["x"]},
        {"sampling_rate": "16k"},
        {"padding_side": 3},
        {"padding_value": []},
        {"feature_extractor_type": "WhisperFeatureExtractor", "hop_length": 0},
    ],
)
def test_an_extractor_that_cannot_be_followed_is_refused(change):
    with pytest.raises(OrtgradError, match="cannot be followed"):
        read_as(PLAIN | change, decoded(tone(16000)), [WAVE])


def test_only_the_start_of_a_long_recording_is_decoded(tmp_path, caplog):
    soundfile.write(path := tmp_path / "a.wav", np.tile(tone(8000, 1), 600), 8000)
    tracemalloc.start()
    try:
        batch, _ = read_as(PLAIN, [{"audio": path}], [replace(WAVE, shape=(None, 1600))])
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(batch[WAVE.name][0, 200:], tone(16000)[200:], atol=1e-3)
    assert "are cut" in caplog.text


def test_a_recording_past_the_limit_is_refused_from_its_header():
    silence = np.zeros(sound.MOST_SAMPLES // 16 + 1, np.int16)
    soundfile.write(file := io.BytesIO(), silence, 1000, format="FLAC")
    with pytest.raises(OrtgradError, match="longer than the limit"):
        read_as(PLAIN, [{"audio": file.getvalue()}], [WAVE])


@pytest.mark.parametrize(
    "value",
    [
        None,
        7,
        "missing.wav",
        b"no sound",
        {"array": [], "sampling_rate": 8000},
        {"array": [1, 2], "sampling_rate": 8000},
        {"array": [0.0, np.nan], "sampling_rate": 8000},
        {"array": [[0.0], [0.0, 0.1]], "sampling_rate": 8000},
        {"array": [0.0, 0.1]},
    ],
)
def test_a_bad_recording_is_named(value):
    with pytest.raises(OrtgradError, match=r"missing\.wav|\"audio\".* 1\b|\"audio\".* 2\b"):
        read_as(PLAIN, [*decoded(tone(16000)), {"audio": value}], [WAVE])
