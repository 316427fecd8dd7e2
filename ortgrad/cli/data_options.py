"""The options that say how to read data. Each command takes those that it would follow."""

from pathlib import Path
from typing import Any

from ortgrad import OrtgradError
from ortgrad.cli.groups import OptionGroup, flag, option


class Images(OptionGroup):
    """Images, by default as the model's files say."""

    image_size: list[int] | None = option("N", "The side of an image, or its height, then width.")
    image_crop: float | None = option("X", "The fraction that a centre crop keeps. 0 stretches.")
    image_mean: list[str] | None = option(
        "X|imagenet", "The mean to subtract: one, or one per channel. imagenet sets the std too."
    )
    image_std: list[str] | None = option("X|imagenet", "The std to divide by: one, or per channel.")
    image_range: list[float] | None = option("X", "Black, then white, in images of over 8 bits.")


class Masks(OptionGroup):
    """Masks."""

    mask_values: list[str] | None = option(
        "N|#RRGGBB", "Each class's value or colour in a mask, in order.", "--mask-value"
    )
    mask_ignore: str | None = option("N|#RRGGBB", "The mask value to ignore. By default 255.")


class Text(OptionGroup):
    """Text and audio, by default as the model's files say."""

    tokenizer: str | None = option("FILE|NAME", "A tokenizer.json, its folder or a hub name.")
    max_length: int | None = option("N", "Cut texts to N tokens. Otherwise none is cut.")
    source_prefix: list[str] | None = option(
        "TEXT", "A prefix for each text, as T5 has, or one for each text of a pair."
    )
    split_pairs: bool | None = flag(
        "--split-pairs/--join-pairs", "Encode a pair of texts as two rows, or as one."
    )
    preprocessor: str | None = option("DIR|NAME", "Another preprocessor_config.json to follow.")
    sampling_rate: int | None = option("HZ", "The sample rate that the model takes.")


class TargetText(OptionGroup):
    """The text that a model learns to write."""

    max_target_length: int | None = option("N", "Cut a decoder's target texts to N tokens.")
    decoder_start: str | None = option("TOKENS", "A decoder's start. By default the model's own.")
    chat_template: str | None = option("FILE", "A Jinja chat template to replace the tokenizer's.")
    stop_tokens: list[str] | None = option(
        "TOKEN", "A token that ends an answer, beside the model's own.", "--stop-token"
    )
    add_eos: bool | None = flag(
        "--add-eos/--no-add-eos", "End plain text with the EOS token. On by default."
    )


class Batching(OptionGroup):
    """Augmenting and batching the training data."""

    random_flip: str | None = option("KIND", "Flip training images: horizontal, vertical or both.")
    random_crop: float | None = option("X", "Crop training images, to at least X of each side.")
    group_by_length: bool | None = flag(
        "--group-by-length/--no-group-by-length", "Batch texts of similar length. On by default."
    )
    packing: bool | None = flag("--packing", "Pack several examples into each row of a batch.")


class Reading(Images, Text):
    """Data."""

    target: list[str] | None = option("COLUMN", "The label's column or key.")
    classes: list[str] | None = option("LABEL", "Each class, in the model's order.", "--class")
    columns: list[str] | None = option("NAME", "A feature's column, or a text's key.", "--column")
    allow_nan: bool | None = flag("--allow-nan", "Let missing values through to the model.")
    decimal: str | None = option(".|,", "A table's decimal mark.")
    encoding: str | None = option("NAME", "The encoding of a table or of JSON. By default UTF-8.")

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        keywords.pop("data", None)
        for name in ("target", "image_size", "source_prefix"):
            if len(keywords.get(name, ())) == 1:
                [keywords[name]] = keywords[name]
        for name in keywords.keys() & {"image_mean", "image_std"}:
            keywords[name] = _levels(keywords[name], name)
        return keywords | ({"image_crop": None} if self.image_crop == 0 else {})


class LabelledData(Reading, Masks, TargetText):
    """Data."""

    data: Path = option(
        "PATH", "Arrays, a table, JSON Lines, or a folder of them, images or audio.", default=...
    )
    corpus: Path | None = option("PATH", "Further documents for ndcg@K, mrr@K and recall@K.")


class Data(LabelledData, Batching):
    """Data."""


def _levels(texts: list[str], name: str) -> list[float] | str:
    try:
        return "imagenet" if texts == ["imagenet"] else list(map(float, texts))
    except ValueError as error:
        raise OrtgradError(
            f'--{name.replace("_", "-")} is "{" ".join(texts)}". Give numbers, or only "imagenet".'
        ) from error
