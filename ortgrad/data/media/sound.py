"""Turning recordings into a model's input."""

import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import soundfile
import soxr

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array, Field, Locate
from ortgrad.data.media.stored import Stored, stored_in
from ortgrad.data.padding import stacked
from ortgrad.data.part import Part, Request
from ortgrad.data.sources.records import Records
from ortgrad.graph.names import attention_masks, listing
from ortgrad.settings.audio import AudioSettings

MOST_SAMPLES = 1 << 25  # of one channel, both as read and as resampled
_RATES = range(1000, 768_001)
_BLOCK = 1 << 20  # values read at once


class Recordings(Part):
    """Fills a waveform, or Whisper's spectrogram, and its attention mask."""

    options = ("columns", "preprocessor", "sampling_rate")
    is_cheap = False

    def __init__(
        self,
        records: Records,
        key: str,
        inputs: Sequence[Field],
        request: Request,
        *,
        may_cut: bool,
    ) -> None:
        self.keys, self._may_cut = [key], may_cut
        self._settings = settings = request.settings.audio
        self._mask = next((field for field in inputs if attention_masks([field.name])), None)
        signals = [field for field in inputs if field is not self._mask]
        if len(signals) != 1 or signals[0].is_integer:
            raise OrtgradError(
                "Audio fills one float input and its attention mask, but the model has "
                f"{listing([field.name for field in inputs])}. Give arrays, or a loader."
            )
        [self._field] = signals
        if settings.unsupported:
            raise OrtgradError(
                f"The model's feature extractor cannot be followed: {settings.unsupported}. Give "
                "arrays that it has prepared, or another with the preprocessor option."
            )
        rate, bands = settings.sampling_rate or 0, settings.mel_bands
        self._rate, self._length = rate, self._field.size(1)
        fits, features = len(self._field.shape or ()) == 2, "a waveform [batch, samples]"
        if bands:
            self._length = settings.chunk_length * rate
            shape = bands, self._length // settings.hop_length
            fits, features = self._field.fits((0, *shape)), f"a spectrogram of shape {shape}"
        if not fits:
            raise OrtgradError(
                f"Audio is made {features}, but {quoted(self._field.name)} has the shape "
                f"{quoted(self._field.shape)}. Give the model's own preprocessor, or a loader."
            )
        if not rate:
            raise OrtgradError(
                "Nothing says at which rate the model takes audio. Give sampling_rate, such as "
                "16000, or with preprocessor the folder of its preprocessor_config.json."
            )
        self._spectrogram = LogMel(settings, rate, bands) if bands else None
        self._cut: list[str] = []

    def parse(self, records: Records) -> list[Stored]:
        return stored_in(records, self.keys[0], "columns")

    def name(self, value: Stored) -> str | None:
        return value.name

    def survey(self, values: Sequence[Stored], locate: Locate) -> None:
        for stored in values:
            with _opened(stored) as file:
                self._needed(file)
                samples = round(file.frames * self._rate / file.samplerate)
            if self._length and samples > self._length:
                if not self._may_cut:
                    raise OrtgradError(
                        f"{stored.place} is longer than the model's {self._length / self._rate:g} "
                        "seconds. Split it and its transcript, or remove it."
                    )
                self._cut.append(stored.place)

    def settle(self) -> dict[str, Any]:
        if self._length and self._cut:
            message = "%d recordings, such as %s, are cut to the model's %g seconds."
            seconds = self._length / self._rate
            logging.getLogger("ortgrad").warning(message, len(self._cut), self._cut[0], seconds)
        return {}

    def collate(self, values: Sequence[Stored], seeds: Array | None) -> dict[str, Array]:
        waves, left = list(map(self._waveform, values)), self._settings.padding_side == "left"
        padded = Field("wave", np.dtype(np.float32), (None, self._length))
        signal = stacked(waves, padded, self._settings.padding_value, left=left)
        is_real = stacked([np.ones_like(wave) for wave in waves], padded, 0, left=left)
        if self._spectrogram:
            signal = stacked(list(map(self._spectrogram, signal)), self._field)
            is_real = is_real[:, :: self._settings.hop_length][:, : signal.shape[-1]]
        batch = {self._field.name: signal.astype(self._field.dtype, copy=False)}
        return batch | ({self._mask.name: is_real.astype(self._mask.dtype)} if self._mask else {})

    def _needed(self, file: Any) -> int:
        """How many samples to read. A second more than is kept lets the resampler settle."""
        frames, rate = int(file.frames), file.samplerate
        if rate not in _RATES or frames * self._rate < rate:
            raise ValueError(f"it holds {frames} samples at {rate} Hz")
        if self._length:
            frames = min(frames, self._length * rate // self._rate + rate)
        if max(frames, frames * self._rate / rate) > MOST_SAMPLES:
            raise ValueError(f"it is longer than the limit of {MOST_SAMPLES:,} samples")
        return frames

    def _waveform(self, stored: Stored) -> Array:
        with _opened(stored) as file:
            frames, step = self._needed(file), _BLOCK // file.channels
            sizes = (min(step, frames - start) for start in range(0, frames, step))
            wave = np.concatenate([file.read(n, "float32", always_2d=True).mean(1) for n in sizes])
            if not (wave.size and np.isfinite(wave).all()):
                raise ValueError("it is cut short, or holds NaN or infinity")
            if file.samplerate != self._rate:
                wave = soxr.resample(wave, file.samplerate, self._rate)
        wave = wave[: self._length]
        if self._settings.normalize:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        return wave


@contextmanager
def _opened(stored: Stored) -> Iterator[Any]:
    try:
        stream = _as_file(stored.content) if isinstance(stored.content, Mapping) else stored.open()
        with stream, soundfile.SoundFile(stream) as file:
            yield file
    except (OSError, ValueError, TypeError, OverflowError, soundfile.SoundFileError) as error:
        reason = getattr(error, "error_string", error)
        raise OrtgradError(
            f"Cannot read the audio {stored.place}: {quoted(reason)}. Give a WAV, FLAC, Ogg or MP3 "
            "file, or remove its line."
        ) from error


def _as_file(decoded: Mapping[str, Any]) -> BinaryIO:
    array, rate = np.atleast_2d(decoded["array"]), decoded.get("sampling_rate", 0)
    if array.dtype.kind != "f" or array.ndim > 2 or rate not in _RATES:
        raise ValueError("it needs an array of floats from -1 to 1, and its sampling_rate")
    columns = array.T if len(array) <= array.shape[1] else array  # one for each channel
    soundfile.write(stream := io.BytesIO(), columns, int(rate), "FLOAT", format="WAV")
    stream.seek(0)
    return stream


class LogMel:
    """Whisper's input: the logarithm of the power in bands of equal width on Slaney's mel scale."""

    def __init__(self, settings: AudioSettings, rate: int, bands: int) -> None:
        self._hop, length = settings.hop_length, settings.n_fft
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
        whole = np.pad(wave, length // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(whole, length)[:: self._hop][:-1]
        power = abs(np.fft.rfft(frames * self._window)) ** 2
        levels = np.log10((self._filters @ power.T).clip(1e-10))
        return np.asarray((levels.clip(levels.max() - 8) + 4) / 4)
