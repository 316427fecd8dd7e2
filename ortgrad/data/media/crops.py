"""The part of an image that the model sees, which a mask shares with its image."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from ortgrad.data.dataset import random_stream
from ortgrad.data.fields import Array
from ortgrad.data.options import DataOptions


@dataclass(frozen=True)
class Crop:
    """It is given in proportions, and so fits an image of any size.

    Attributes:
        aspect: Its width over its height. None is the image's own.
        part: Of each side of the largest such box that fits.
        place: From 0 at the left and the top to 1 at the right and the bottom.
        mirrored: The axes to reverse.
    """

    aspect: float | None
    part: float = 1.0
    place: tuple[float, float] = (0.5, 0.5)
    mirrored: tuple[int, ...] = ()

    @classmethod
    def central(cls, options: DataOptions, size: tuple[int, int]) -> Self:
        part = 1.0 if options.image_crop == "auto" else options.image_crop
        return cls(None) if part is None else cls(size[0] / size[1], part)

    def varied(self, options: DataOptions, seed: int) -> Self:
        if not (options.random_flip or options.random_crop):
            return self
        part, x, y, *coins = random_stream(seed).random_sample(5)
        axes = {None: (), "vertical": (0,), "horizontal": (1,), "both": (0, 1)}[options.random_flip]
        crop = replace(self, mirrored=tuple(axis for axis in axes if coins[axis] < 0.5))
        if least := options.random_crop:
            crop = replace(crop, part=least + (1 - least) * part, place=(x, y))
        return crop

    def of(self, image: Image.Image, size: tuple[int, int], resampling: Image.Resampling) -> Array:
        whole = np.array(image.size, float)
        sides = whole
        if self.aspect:
            sides = np.minimum(whole, (whole[1] * self.aspect, whole[0] / self.aspect))
        left, top = corner = (whole - self.part * sides) * self.place
        right, bottom = np.minimum(corner + self.part * sides, whole)
        resized = image.resize(size, resampling, (left, top, right, bottom))
        return np.flip(np.asarray(resized), self.mirrored)
