"""Turning audio files into a model's input."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array, Field
from ortgrad.data.model_files import settings_beside
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import stacked
from ortgrad.graph.names import attention_masks, listing

logger = logging.getLogger("ortgrad")

_CONFIG = "preprocessor_config.json"
_WAVEFORM, _LOG_MEL = "Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor"


class Sound:
    """Makes batches of waveforms, or of Whisper's spectrograms, as the model's publisher says."""

    def __init__(self, inputs: Sequence[Field], options: DataOptions) -> None:
        self._mask = next((field for field in inputs if attention_masks([field.name])), None)
        signals = [field for field in inputs if field is not self._mask]
        if len(signals) != 1 or signals[0].is_integer or len(signals[0].shape or ()) not in (2, 3):
            raise OrtgradError(
                "Audio fills one float input and its attention mask, but the model has "
                f"{listing([field.name for field in inputs])}. Give arrays, or a loader."
            )
        [self._field] = signals
        config = settings_beside(options.preprocessor or options.tokenizer, _CONFIG)
        self._rate: int = options.sampling_rate or config.get("sampling_rate", 16000)
        self._is_normalised = config.get("do_normalize", False)
        self._spectrogram = None
        self._most_samples = self._field.size(1)
        kind, rank = config.get("feature_extractor_type", _WAVEFORM), len(self._field.shape or ())
        if (kind, rank) == (_LOG_MEL, 3):
            self._spectrogram = LogMel(config, self._rate)
            self._most_samples = self._spectrogram.samples
        elif (kind, rank) != (_WAVEFORM, 2):
            raise OrtgradError(
                f"Audio is made a waveform [batch, samples], or Whisper's spectrogram, but "
                f"{quoted(self._field.name)} has {rank} axes and the features are {quoted(kind)}. "
                f"Give the model's {_CONFIG} with the preprocessor option, or use a loader."
            )
        if not config and (options.preprocessor or not options.sampling_rate):
            message = "There is no %s, so the audio is given at %d Hz and is not normalised."
            logger.warning(message, _CONFIG, self._rate)

    def survey(self, paths: Sequence[Path], *, may_cut: bool) -> None:
        """Check every header."""
        too_long = []
        for path in paths:
            with _opened(path) as file:
                samples = round(file.frames * self._rate / file.samplerate)
            if not samples:
                raise OrtgradError(f"{quoted(path)} holds no sound. Replace or remove it.")
            if samples > (self._most_samples or samples):
                too_long.append(path)
        if too_long:
            problem = (
                f"{len(too_long)} of {len(paths)} recordings, such as {quoted(too_long[0])}, are "
                f"longer than the model's {(self._most_samples or 0) / self._rate:g} seconds"
            )
            if not may_cut:
                raise OrtgradError(f"{problem}. Split them and their transcripts, or remove them.")
            logger.warning("%s, and are cut.", problem)

    def batch(self, paths: Sequence[Path]) -> dict[str, Array]:
        rows = [self._waveform(path) for path in paths]
        lengths = list(map(len, rows))
        if self._spectrogram:
            rows = list(map(self._spectrogram, rows))
            lengths = [-(-length // self._spectrogram.hop) for length in lengths]
        batch = {self._field.name: (signal := stacked(rows, self._field))}
        if self._mask:
            is_real = np.arange(signal.shape[-1]) < np.reshape(lengths, (-1, 1))
            batch[self._mask.name] = is_real.astype(self._mask.dtype)
        return batch

    def _waveform(self, path: Path) -> Array:
        with _opened(path) as file:
            wave: Array = file.read(dtype="float32", always_2d=True).mean(axis=1)
            wave = resampled(wave, round(len(wave) * self._rate / file.samplerate))
        wave = wave[: self._most_samples]
        return (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7) if self._is_normalised else wave


def resampled(wave: Array, samples: int) -> Array:
    """The same spectrum, less the frequencies that so many samples cannot hold."""
    if samples == len(wave):
        return wave
    return np.fft.irfft(np.fft.rfft(wave, norm="forward"), samples, norm="forward")


class LogMel:
    """Whisper's input: the logarithm of the power in bands of equal width on Slaney's mel scale."""

    def __init__(self, config: dict[str, Any], rate: int) -> None:
        self.hop: int = config.get("hop_length", 160)
        self.samples: int = config.get("chunk_length", 30) * rate
        length, bands = config.get("n_fft", 400), config.get("feature_size", 80)
        self._window = np.hanning(length + 1)[:-1]

        step = np.log(6.4) / 27  # the scale is linear up to 15 mel, which is 1 kHz
        mels = np.linspace(0, 15 + np.log(8) / step, bands + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
        low, middle, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
        hertz = np.fft.rfftfreq(length, 1 / rate)
        slopes = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
        self._filters = slopes.clip(0) * 2 / (high - low)

    def __call__(self, wave: Array) -> Array:
        length = len(self._window)
        whole = np.pad(np.pad(wave, (0, self.samples - len(wave))), length // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(whole, length)[:: self.hop][:-1]
        power = abs(np.fft.rfft(frames * self._window)) ** 2
        levels = np.log10((self._filters @ power.T).clip(1e-10))
        return np.asarray((levels.clip(levels.max() - 8) + 4) / 4)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            yield file
    except (OSError, ValueError, TypeError, soundfile.SoundFileError) as error:
        reason = getattr(error, "error_string", error)
        raise OrtgradError(
            f"Cannot read the audio {quoted(path)}: {quoted(reason)}. Give a WAV, FLAC, Ogg or MP3 "
            "file, or remove its line."
        ) from error
