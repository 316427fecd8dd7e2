"""The options that overrule what is brought back of an export by default."""

from dataclasses import dataclass
from typing import Annotated

from ortgrad.cli.groups import option

Tie = Annotated[
    bool | None,
    option("--tie/--no-tie", None, "Join weights stored twice. By default, if they were tied."),
]
Untie = Annotated[
    bool | None,
    option("--untie/--no-untie", None, "Part merged weights. By default, if they were apart."),
]
Detach = Annotated[
    bool | None,
    option("--detach/--no-detach", None, "Stop gradients at a recorded detach. On by default."),
]
BatchNorm = Annotated[
    str, option("--batch-norm", "MODE", "update or frozen. By default, as exported.")
]


@dataclass
class RepairOptions:
    tie: Tie = None
    untie: Untie = None
    detach: Detach = None
    batch_norm: BatchNorm = "auto"
