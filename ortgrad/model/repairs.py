"""Bringing back what an export has lost of the model, and following a file in how that was done."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Self, get_args

from gradient_builders.errors import OrtgradError
from ortgrad.arguments import require, require_choice
from ortgrad.graph.names import Patterns, as_patterns

BatchNormMode = Literal["auto", "update", "frozen", "as_written"]


@dataclass(frozen=True)
class Repairs:
    """By default each goes by the evidence in the model's file. See docs/changing-the-model.md.

    Attributes:
        tie: Train a matrix that is stored twice as one. Names are those of the copies.
        untie: Give each reader a copy of these weights, or of all that look merged.
        detach: Whether a `detach` that the file records stops the gradient.
        batch_norm: "update" normalises by the batch, and "frozen" by the running statistics.
            "as_written" leaves each node as it is, and "auto" puts it in the mode recorded for it.
    """

    tie: bool | Patterns | None = None
    untie: bool | Patterns | None = None
    detach: bool | None = None
    batch_norm: BatchNormMode = "auto"

    def __post_init__(self) -> None:
        require_choice("batch_norm", self.batch_norm, get_args(BatchNormMode))
        require(isinstance(self.detach, bool | None), "detach", self.detach, "True or False")
        for name in ("tie", "untie"):
            if not isinstance(patterns := getattr(self, name), bool | None):
                object.__setattr__(self, name, as_patterns(patterns, "weight"))

    @property
    def repairs(self) -> "Repairs":
        """These options alone, of a record that extends them."""
        return Repairs(self.tie, self.untie, self.detach, self.batch_norm)

    def following(self, other: "Repairs") -> Self:
        """With the other's choice wherever this one has made none."""
        left_open = (f.name for f in fields(Repairs) if getattr(self, f.name) == f.default)
        return replace(self, **{name: getattr(other, name) for name in left_open})

    def as_record(self) -> dict[str, Any]:
        """For the JSON of checkpoints, adapters, converted states and baselines."""
        return {"repairs": asdict(self.repairs)}


BY_EVIDENCE = Repairs()


def recorded(record: Mapping[str, Any]) -> Repairs:
    """Those that a stored run was made with, unless its options said otherwise."""
    try:
        return Repairs(**record["repairs"])
    except TypeError as error:
        raise OrtgradError(
            "The file's repairs are damaged, or from a newer release. Upgrade ortgrad."
        ) from error
