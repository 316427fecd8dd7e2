"""How to read a data file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.reading import matches
from ortgrad.settings import Settings


@dataclass(frozen=True)
class DataOptions:
    """What the user says, before the model's settings. All are plain values, fit for JSON."""

    target: str | Sequence[str] | None = None
    """The column or key that holds the label. Several columns of a table make one vector."""
    classes: Sequence[str] | None = None
    """The label of each class, in the model's order. By default its own, or sorted."""
    columns: Sequence[str] | None = None
    """A table's feature columns in order, or the one or two keys that hold a record's text."""
    allow_nan: bool = False
    """Let missing and infinite input values through, for a model that deals with them."""
    decimal: str | None = None
    """A table's decimal mark, where its numbers do not show it."""
    encoding: str | None = None
    """A text file's encoding, where it is not UTF-8 and has no byte-order mark."""

    image_size: int | Sequence[int] | None = None
    """A side, or height and width. By default the model's own, or else 224."""
    image_crop: float | Literal["auto"] | None = "auto"
    """The part of the image that the centre crop keeps. None stretches the whole image."""
    image_mean: Sequence[float] | Literal["imagenet"] | None = None
    image_std: Sequence[float] | Literal["imagenet"] | None = None
    """For pixels between 0 and 1: one value, or one per channel. By default the model's own."""

    tokenizer: str | None = None
    """A `tokenizer.json`, its folder, or a name on the Hugging Face hub."""
    max_length: int | None = None
    """Longer texts are cut. Without it, a text that is too long for the model is refused."""
    causal_lm: bool = False
    """The target is the text's own tokens."""
    split_pairs: bool | None = None
    """A pair of texts is two rows that belong together. By default so for the contrastive loss."""

    image_range: Sequence[float] | None = None
    """The values of black and white in images of more than 8 bits. By default found from them."""
    feature_names: dict[str, list[str]] = field(default_factory=dict, hash=False)
    """The columns that each key has had. Reading fills it in, and orders later columns by it."""

    source_prefix: str | Sequence[str] | None = None
    """What goes before a text, such as T5's "summarize: ". A list has one for each of a pair."""
    decoder_start: str | None = None
    """The tokens that a decoder starts with. By default the one that `config.json` names."""
    max_target_length: int | None = None
    """As `max_length`, for the text that a decoder is to write."""
    preprocessor: str | None = None
    """Where audio's `preprocessor_config.json` is. By default beside the tokenizer."""
    sampling_rate: int | None = None
    """What audio is resampled to. By default the preprocessor's rate, or else 16000."""

    chat_template: str | None = None
    """A Jinja file, in place of the template that lies beside the tokenizer."""
    stop_tokens: Sequence[str] | None = None
    """The tokens that end an answer, beside the model's own. Reading chats fills it in."""
    add_eos: bool | None = None
    """End plain text with the end-of-sequence token. By default so if the tokenizer names one."""
    group_by_length: bool = True
    """Give a language model's shuffled batches examples of similar length, to save padding."""
    packing: bool = False
    """Let the examples of a batch share rows, if the model can keep them apart."""

    preferences: bool | None = None
    """An example is a chosen and a rejected answer. The loss sets it."""
    rows_per_example: int = 1
    """So many rows follow one another and stay together. A pair or triplet loss sets it."""
    corpus: str | None = None
    """A file or a folder of further documents, for the retrieval metrics to search among."""

    random_flip: str | None = None
    """Mirror half of the training images: "horizontal", "vertical" or "both"."""
    random_crop: float | None = None
    """Crop training images anywhere, keeping between this part of each side and all that fits."""
    mask_values: Sequence[int | str] | None = None
    """Each class's value in a mask, or its colour as "#rrggbb". By default found from the masks."""
    mask_ignore: int | str | None = None
    """The value or colour of pixels that do not count. By default 255, unless that is a class."""

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise OrtgradError(f'decimal is {quoted(self.decimal)}. Give "." or ",".')
        for option in ("image_crop", "random_crop"):
            if (part := getattr(self, option)) not in (None, "auto") and not 0 < part <= 1:
                raise OrtgradError(f"{option} is {part}. Give a part above 0, up to 1.")
        if self.random_crop is True:
            raise OrtgradError("random_crop is True. Give the least part to keep, such as 0.7.")
        if (flip := self.random_flip) not in (None, "horizontal", "vertical", "both"):
            raise OrtgradError(
                f'random_flip is {quoted(flip)}. Give "horizontal", "vertical" or "both".'
            )
        if (ends := self.image_range) is not None and not (len(ends) == 2 and ends[0] < ends[1]):
            raise OrtgradError(f"image_range is {ends}. Give black's value, then white's.")
        for option in ("max_length", "max_target_length", "sampling_rate"):
            if (number := getattr(self, option)) is not None and number < 1:
                raise OrtgradError(f"{option} is {number}. Give a positive number.")
        for option in ("tokenizer", "chat_template", "preprocessor", "corpus"):
            if isinstance(path := getattr(self, option), os.PathLike):
                object.__setattr__(self, option, os.fspath(path))
        if not isinstance(self.corpus, str | None):
            raise OrtgradError('corpus is no path. Give a file with lines like {"text": "..."}.')
        for option in ("classes", "columns", "mask_values", "stop_tokens"):
            if (given := getattr(self, option)) is None:
                continue
            names = (given,) if isinstance(given, str) else tuple(map(str, given))
            # A model may give two classes one name, as ImageNet's do.
            if not names or (option != "classes" and len(set(names)) < len(names)):
                raise OrtgradError(f"{option} is empty or repeats a name. Give each name once.")
            object.__setattr__(self, option, names)

    @staticmethod
    def asked_in(options: Mapping[str, Any]) -> list[str]:
        """The names of those that ask for something, unlike None, False or the default."""
        return [
            n
            for n, x in options.items()
            if not (x is None or x is False or x is getattr(DataOptions, n, None))
        ]

    def following(self, settings: Settings, keys: Sequence[str]) -> Self:
        """With the model's classes, and the keys of its training data where this data has them."""
        found: dict[str, Any] = {"classes": settings.classes}
        for name in ("target", "columns"):
            known = getattr(settings, name)
            if all(
                matches(str(key), keys)
                for key in ([known] if isinstance(known, str) else known or ())
            ):
                found[name] = known
        return replace(self, **{n: x for n, x in found.items() if getattr(self, n) is None})

    def copy(self) -> Self:
        """The same options, with `feature_names` that reading can add to."""
        return replace(self, feature_names=dict(self.feature_names or {}))

    @property
    def targets(self) -> list[str]:
        names = [self.target] if isinstance(self.target, str | int) else self.target
        return [] if names is None else list(map(str, names))  # pandas numbers unnamed columns
