"""Dynamic loss scaling, for float16."""

import math

from gradient_builders.core import DataType, Spec, Tensor, emitting, op, placeholder


class LossScale:
    """What the loss is multiplied by, lest small float16 gradients be rounded to zero.

    An overflow halves it, and `GROWTH_STEPS` steps without one double it. A loss that is not
    finite is no fault of the scale's, and leaves it alone.
    """

    NAME, COUNT_NAME = "loss_scale", "loss_scale.good_steps"
    LEAST, FIRST, MOST = 1.0, 2.0**16, 2.0**32
    GROWTH_STEPS = 2000

    def __init__(self) -> None:
        self.initial = {self.NAME: self.FIRST, self.COUNT_NAME: 0.0}
        self.now = {name: placeholder(Spec(DataType.FLOAT, ())) for name in self.initial}
        self.factor = self.now[self.NAME]

    def next(self, loss: Tensor, squared_norm: Tensor) -> dict[str, Tensor]:
        """The state after a step with this loss, and this squared norm of its gradients."""
        with emitting(name=self.NAME, internal=True):
            fits, count = squared_norm < math.inf, self.now[self.COUNT_NAME] + 1
            waits = count < float(self.GROWTH_STEPS)
            factor = self.factor * op.Where(fits, op.Where(waits, 1.0, 2.0), 0.5)
            following = {
                self.NAME: op.Clip(factor, self.LEAST, self.MOST),
                self.COUNT_NAME: op.Where(fits & waits, count, 0.0),
            }
            counts = abs(loss) < math.inf
            return {name: op.Where(counts, y, self.now[name]) for name, y in following.items()}
