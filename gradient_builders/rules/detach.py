"""A value that passes no gradient, for a loss to use."""

from gradient_builders.core import COMPOSITE, Tensor, composite, no_gradient, op

no_gradient("Detach", domain=COMPOSITE)


def detach(x: Tensor) -> Tensor:
    return composite("Detach", lambda x: [op.Identity(x)], x)[0]
