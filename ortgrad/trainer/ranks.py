"""The processes that train one model together."""

from collections.abc import Sequence


class Ranks:
    """A process on its own. `distributed.Group` is the same for several.

    Attributes:
        rank: This process's number, from 0 to below `size`.
    """

    rank, size = 0, 1

    def meet(self, place: str, *numbers: float) -> Sequence[Sequence[float]]:
        """Wait until all have come to the same place. For each number, every rank's value."""
        return [(number,) for number in numbers]

    def close(self) -> None:
        return
