"""The record of a model's settings. None and empty values mean that nothing says."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from ortgrad.settings.audio import AudioSettings
from ortgrad.settings.files import Files
from ortgrad.settings.image import ImageSettings


@dataclass(frozen=True)
class TextSettings:
    """A tokenizer, and how the model is served with it."""

    definition: str | None = field(default=None, repr=False)
    """The text of a `tokenizer.json`."""
    characters: Mapping[str, int] = field(default_factory=dict, repr=False)
    """The `vocab.json` of a CTC model that has no such tokenizer."""
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """By names such as "eos_token"."""
    pad_id: int | None = None
    padding_side: str = "right"
    truncation_side: str = "right"
    max_positions: int | None = None
    max_target_positions: int | None = None
    """The most tokens that the model, or its decoder, takes. Longer texts are refused."""
    max_length: int | None = None
    max_target_length: int | None = None
    """Where the user has asked for texts to be cut."""
    chat_templates: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Jinja sources by name. Empty unless one is the "default"."""
    stop_tokens: Sequence[str] = ()
    """Those that end generation, the usual one first."""
    source_prefix: Sequence[str] = ()
    """What goes before each text of an example. The last also stands for any further text."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """Sentence Transformers' prefixes for a "query", for a "document", and by "default"."""
    decoder_start: Sequence[int] = ()
    """What a decoder is given before its first prediction."""
    target_prefix: Sequence[int] | None = None
    target_suffix: Sequence[int] | None = None
    """The tokens around a target text, where they are not those around a source text."""
    target_problem: str | None = None
    """The message with which to refuse a target text, if nothing names its language."""
    position_limit: int | None = None
    """How far `max_length` can raise `max_positions`, which may be only the usual length."""
    upper_case: bool = False
    """Whether a transcript is put in capitals before it is spelled with `characters`."""


@dataclass(frozen=True)
class Job:
    """What the model was trained to do, which is what it is evaluated on."""

    loss: str | None = None
    """A name of `ortgrad.losses.by_name`."""
    loss_settings: Mapping[str, Any] = field(default_factory=dict)
    output: str | None = None
    metrics: Sequence[str] = ()


class Outputs(NamedTuple):
    """What the graph tells of its classes."""

    class_counts: Collection[int] | None = None
    """How many classes a config may name. None is any number."""
    new_head: int | None = None
    """The size of a head that the files do not describe."""


@dataclass(frozen=True)
class Settings:
    """What a model must be served with, beside its graph."""

    classes: Sequence[str] | None = None
    feature_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    target: str | Sequence[str] | None = None
    columns: Sequence[str] | None = None
    """The keys that the training data had. Later data is read by them, if it has them."""
    text: TextSettings = field(default_factory=TextSettings)
    image: ImageSettings = field(default_factory=ImageSettings)
    audio: AudioSettings = field(default_factory=AudioSettings)
    pooling: str | None = None
    """How token vectors become an embedding, in the words of `ortgrad.losses.pool`."""
    normalize: bool = False
    """Whether an embedding is served with length 1."""
    unpoolable: str | None = None
    """Why the served embedding is more than that, such as a Dense module outside the graph."""
    job: Job = field(default_factory=Job)
    run: Mapping[str, Any] = field(default_factory=dict)
    """The options, seed and versions of the run that trained it. No data, and no paths."""

    # These two are not stored.
    outputs: Outputs = field(default=Outputs(), compare=False, repr=False)
    files: Files = field(default_factory=Files, compare=False, repr=False)
    """The model's own, with those of the tokenizer and the preprocessor that the user gave."""

    def with_fitting_classes(self) -> Self:
        counts = self.outputs.class_counts
        return (
            self
            if counts is None or len(self.classes or ()) in counts
            else replace(self, classes=None)
        )
