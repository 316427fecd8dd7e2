"""The options that say how to read data, which `train` and `preview` share."""

from pathlib import Path
from typing import Any

from ortgrad.cli.groups import OptionGroup, flag, option


class Images(OptionGroup):
    """Images and masks."""

    image_size: list[int] | None = option("N", "The side of an image, or its height, then width.")
    image_crop: float | None = option("X", "The fraction that a centre crop keeps. 0 stretches.")
    image_mean: list[float] | None = option("X", "The mean to subtract: one, or one per channel.")
    image_std: list[float] | None = option("X", "The std to divide by: one, or one per channel.")
    image_range: list[float] | None = option("X", "Black, then white, in images of over 8 bits.")
    random_flip: str | None = option("KIND", "Flip training images: horizontal, vertical or both.")
    random_crop: float | None = option("X", "Crop training images, to at least X of each side.")
    mask_values: list[str] | None = option(
        "N|#RRGGBB", "Each class's value or colour in a mask, in order.", "--mask-value"
    )
    mask_ignore: str | None = option("N|#RRGGBB", "The mask value to ignore. By default 255.")


class Text(OptionGroup):
    """Text and audio."""

    tokenizer: str | None = option("FILE|NAME", "A tokenizer.json, its folder or a hub name.")
    max_length: int | None = option("N", "Truncate texts to N tokens.")
    max_target_length: int | None = option("N", "Truncate a decoder's target texts to N tokens.")
    source_prefix: str | None = option("TEXT", "A prefix for each source text, as T5 has.")
    decoder_start: str | None = option("TOKENS", "A decoder's start. By default config.json's.")
    chat_template: str | None = option("FILE", "A Jinja chat template to replace the tokenizer's.")
    split_pairs: bool | None = flag(
        "--split-pairs/--join-pairs", "Encode a pair of texts as two rows, or as one."
    )
    add_eos: bool | None = flag(
        "--add-eos/--no-add-eos", "End plain text with the EOS token. On by default."
    )
    group_by_length: bool | None = flag(
        "--group-by-length/--no-group-by-length", "Batch texts of similar length. On by default."
    )
    packing: bool | None = flag("--packing", "Pack several examples into each row of a batch.")
    preprocessor: str | None = option("DIR|NAME", "Where audio's preprocessor_config.json is.")
    sampling_rate: int | None = option("HZ", "Audio's sample rate. By default the preprocessor's.")


class Data(Images, Text):
    """Data."""

    data: Path = option("PATH", "An .npz, a table, JSON Lines, or a data folder.", default=...)
    target: list[str] | None = option("COLUMN", "The label's column or key.")
    classes: list[str] | None = option("LABEL", "Each class, in the model's order.", "--class")
    columns: list[str] | None = option("NAME", "A feature's column, or a text's key.", "--column")
    allow_nan: bool | None = flag("--allow-nan", "Let missing values through to the model.")
    decimal: str | None = option(".|,", "A table's decimal mark.")
    encoding: str | None = option("NAME", "A text file's encoding. By default UTF-8.")

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        del keywords["data"]
        for name in ("target", "image_size"):
            if len(keywords.get(name, ())) == 1:
                [keywords[name]] = keywords[name]
        return keywords | ({"image_crop": None} if self.image_crop == 0 else {})
