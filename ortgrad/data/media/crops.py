"""The part of an image that the model sees, which a mask shares with its image."""

import numpy as np
from PIL import Image

from ortgrad.data.dataset import random_stream
from ortgrad.data.fields import Array
from ortgrad.data.options import DataOptions
from ortgrad.settings.image import ImageSettings

_MOST_WASTE = 16  # pixels resized for each that is kept, as of a long thin image
_AXES = {None: (), "vertical": (0,), "horizontal": (1,), "both": (0, 1)}


class Crop:
    """Resizes and crops as the settings say or, with a seed, as augmentation does."""

    def __init__(self, settings: ImageSettings, options: DataOptions, seed: int | None) -> None:
        self._settings = settings
        self._part: float | None = None  # of each side of the largest box that fits
        self._mirrored: tuple[int, ...] = ()
        if seed is not None and (options.random_flip or options.random_crop):
            part, x, y, *coins = random_stream(seed).random_sample(5)
            self._place = y, x
            self._mirrored = tuple(a for a in _AXES[options.random_flip] if coins[a] < 0.5)
            if least := options.random_crop:
                self._part = least + (1 - least) * part

    def of(self, image: Image.Image, size: tuple[int, int], resample: int | None = None) -> Array:
        """`size` is a height and a width. A mask's may be another than its image's."""
        resample = self._settings.resample if resample is None else resample
        whole = np.array(image.size[::-1])
        scaled = np.array(self._settings.scaled(*whole.tolist()))
        kept = np.array(self._settings.size or scaled)
        corner = (np.round if self._settings.rounds_centre else np.floor)((scaled - kept) / 2)
        if self._part:
            fitting = whole if self._settings.stretches else kept * (whole / kept).min()
            corner, kept = (whole - self._part * fitting) * self._place, self._part * fitting
            scaled = whole
        elif tuple(kept) == size and scaled.prod() <= _MOST_WASTE * kept.prod():
            # In two steps, as processors do, which gives their pixels and pads with black.
            resized = image.resize(tuple(scaled[::-1]), resample)
            box = (*corner[::-1], *(corner + kept)[::-1])
            return np.flip(np.asarray(resized.crop(box)), self._mirrored)
        ends = (np.array([corner, corner + kept]) * whole / scaled).clip(0, whole)
        box = tuple(ends[:, ::-1].flat)
        return np.flip(np.asarray(image.resize(size[::-1], resample, box)), self._mirrored)
