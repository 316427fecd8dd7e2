"""How a model's audio input is prepared, and how Transformers' configs say so."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from gradient_builders.errors import OrtgradError, quoted

_WAVEFORM, _LOG_MEL = "Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor"
_WAVEFORM_MODELS = (
    *("wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio"),
    *("unispeech", "unispeech-sat", "sew", "sew-d"),
)
_LARGEST = {
    "sampling_rate": 768_000,
    "mel_bands": 1024,
    "n_fft": 16384,
    "hop_length": 16384,
    "chunk_length": 600,
}


@dataclass(frozen=True)
class AudioSettings:
    """The model gets the waveform, or Whisper's log-mel spectrogram. Plain values, fit for JSON."""

    sampling_rate: int | None = None
    normalize: bool = False
    """Whether each recording gets a mean of 0 and a variance of 1."""
    padding_value: float = 0.0
    padding_side: str = "right"
    mel_bands: int | None = None
    """None for the waveform."""
    n_fft: int = 400
    hop_length: int = 160
    chunk_length: int = 30
    """The seconds that each spectrogram covers."""
    unsupported: str | None = None
    """Why the model's own feature extractor cannot be followed."""

    def __post_init__(self) -> None:
        for name, most in _LARGEST.items():
            value = getattr(self, name)
            if value is not getattr(AudioSettings, name) and not (
                isinstance(value, int) and 0 < value <= most
            ):
                raise OrtgradError(f"{name} is {quoted(value)}. Give a whole number up to {most}.")
        if not (isinstance(self.padding_value, int | float) and abs(self.padding_value) < 1e30):
            raise OrtgradError(f"padding_value is {quoted(self.padding_value)}. Give a number.")
        if self.padding_side not in ("left", "right"):
            raise OrtgradError(f'padding_side is {quoted(self.padding_side)}. Give "right".')

    @classmethod
    def of(cls, config: Mapping[str, Any], model: Mapping[str, Any] | None = None) -> Self:
        """From a preprocessor's config, which may be empty or of another kind.

        `model` is the `config.json`, which names the feature extractor of older folders.
        """
        said = {key: x for key, x in config.items() if x is not None}
        kind = said.get("feature_extractor_type")
        if kind not in (_WAVEFORM, _LOG_MEL) and not said.keys() & {
            "sampling_rate",
            "feature_size",
        }:
            return cls()
        if not kind and (family := (model or {}).get("model_type")):
            kind = _WAVEFORM if family in _WAVEFORM_MODELS else family
            kind = _LOG_MEL if family == "whisper" else kind
        keys = ["padding_value", "padding_side"]
        values: dict[str, Any] = {
            "sampling_rate": said.get("sampling_rate", 16000 if kind else None)
        }
        if kind == _LOG_MEL and not said.get("dither"):
            keys += ["n_fft", "hop_length", "chunk_length"]
            values["mel_bands"] = said.get("feature_size", 80)
        elif kind in (_WAVEFORM, None) and said.get("feature_size", 1) == 1:
            values["normalize"] = bool(said.get("do_normalize", kind))
        else:
            features = "has dither" if kind == _LOG_MEL else f"makes the features of {quoted(kind)}"
            return cls(unsupported=f"it {features}" if kind else "its config names no class")
        try:
            return cls(**values, **{key: said[key] for key in keys if key in said})
        except OrtgradError as error:
            return cls(unsupported=str(error).partition(". Give")[0])

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """`options` are fields of `DataOptions`. Those that are None say nothing."""
        rate = options.get("sampling_rate")
        return self if rate is None else replace(self, sampling_rate=int(rate))

    def written(
        self, config: Mapping[str, Any], model: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The preprocessor's config, changed where it says something else."""
        if self == self.of(config, model) or self.unsupported or self.sampling_rate is None:
            return dict(config)
        keys = ["sampling_rate", "padding_value", "padding_side"]
        values = {"feature_extractor_type": _WAVEFORM, "do_normalize": self.normalize}
        if self.mel_bands:
            keys += ["n_fft", "hop_length", "chunk_length"]
            values = {"feature_extractor_type": _LOG_MEL}
        # These follow from the others, and the loader would keep them as they are.
        derived = "mel_filters", "n_samples", "nb_max_frames"
        kept = {key: x for key, x in config.items() if key not in derived}
        changed = {key: getattr(self, key) for key in keys}
        return {**kept, **values, "feature_size": self.mel_bands or 1, **changed}
