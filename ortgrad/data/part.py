"""The pieces that a kind of example is put together from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradient_builders.errors import OrtgradError
from ortgrad.data.fields import Array, Field, Locate
from ortgrad.data.options import DataOptions
from ortgrad.data.sources.records import Records
from ortgrad.graph.names import listing
from ortgrad.settings import Settings


class Request(NamedTuple):
    """What data is opened for."""

    fields: Sequence[Field]
    options: DataOptions
    settings: Settings
    """The model's, with `options` put first."""
    part: "MakePart | None" = None
    """Makes the one part of an example, for a loss that brings its own."""

    @property
    def inputs(self) -> list[Field]:
        return [field for field in self.fields if not (field.target or field.optional)]

    @property
    def target(self) -> Field | None:
        """The one target that records must give. There is none when predicting."""
        targets = [f for f in self.fields if f.target and not f.optional]
        if len(targets) > 1:
            raise OrtgradError(
                f"Such data has one label per example, but the loss needs "
                f"{listing([field.name for field in targets])}. Give the data as arrays."
            )
        return targets[0] if targets else None


class Part(ABC):
    """Fills some keys of a batch from some keys of a record: a text, an image or a label, say.

    When data is opened, every record is parsed and surveyed, a block at a time. Then small data is
    encoded once. Large data is parsed and encoded again in each epoch.
    """

    options: Sequence[str] = ()
    """The data options that it follows. Giving one that no part follows is an error."""
    keys: Sequence[str] = ()
    """Those of a record that it reads."""
    rows = 1
    """How many rows of a batch one example fills."""
    is_cheap = True
    """Whether collating costs so little that a prefetching thread would only slow it."""
    is_random = False
    """Whether `collate` can use seeds."""
    reads_weights = False
    """Whether `collate` runs the model that is being trained."""

    @abstractmethod
    def parse(self, records: Records) -> Sequence[Any]:
        """A value for each record, checked as far as that is cheap."""

    def name(self, value: Any) -> str | None:
        """What a prediction for this parsed value is called: its text, or its file's path."""
        return None

    def survey(self, values: Sequence[Any], locate: Locate) -> None:  # noqa: B027
        """Look at parsed values before training, to refuse them or to learn from them."""

    def settle(self) -> dict[str, Any]:
        """Called last on opening. Returns the data options that it has found, such as classes."""
        return {}

    def is_doubtful(self, value: Any) -> bool:
        """Whether `encode` may well refuse it. Of large data, these are tried before training."""
        return False

    def encode(self, values: Sequence[Any], locate: Locate) -> Sequence[Any]:
        """The work that is worth keeping between epochs, such as tokenizing."""
        return values

    def is_left_out(self, value: Any) -> bool:
        """Whether an encoded value's example is dropped. It must then be `is_doubtful` too."""
        return False

    def length(self, value: Any) -> int:
        """Of an encoded value, where a batch is padded to its longest."""
        return 0

    @abstractmethod
    def collate(self, values: Sequence[Any], seeds: Array | None) -> dict[str, Array]:
        """The arrays for these encoded values, which may be none. Seeds come only in training."""


MakePart = Callable[[Records, Request], Part]
