"""The options that `record` and `compare` share."""

from pathlib import Path

from ortgrad.cli import options
from ortgrad.cli.groups import OptionGroup, flag, option


class RecipeOptions(OptionGroup):
    """What to compute, which a baseline remembers."""

    inputs: Path | None = option("FILE.npz", "One batch. Inputs that it lacks are random.")
    wrt: list[str] | None = options.WRT
    gradients: bool | None = flag("--gradients/--no-gradients", "Compute gradients. On by default.")
    loss: str | None = option("NAME", "Also train with this loss, as `ortgrad train` would.")
    optimizer: str | None = option("NAME", "The optimizer to train with. By default sgd.")
    steps: int | None = option("N", "The number of training steps. By default 3.")
    output: str | None = options.OUTPUT
    target: str | None = option("NAME", "The label's key in the batch.")
    random_seed: int | None = option("N", "The seed of the random inputs.", "--seed")
