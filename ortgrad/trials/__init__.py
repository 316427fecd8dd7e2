"""Before a kind of native kernel is first used on a card, it is compared with its definition.

`cases` has the small graphs, `comparison` runs them, and `verdicts` remembers and reports.
"""

from ortgrad.trials.comparison import Card
from ortgrad.trials.verdicts import Verdicts

__all__ = ["Card", "Verdicts"]
