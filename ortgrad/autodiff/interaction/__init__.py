"""Proving that each row of a batch gives what it would give alone.

The proof follows the axis that holds the rows through the graph. A node keeps them apart only if
its rule in `gradient_builders.batching.axes` says so, or if the nodes that it is made of do. Any
other mixes them, and so does one that computes with a row's place in the batch or with their count.
"""

from collections.abc import Collection, Mapping, Sequence

from gradient_builders.core import Tensor, topological
from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.interaction.flow import Flow, RowAxis
from ortgrad.autodiff.interaction.proof import Proof


def refuse_interacting_rows(
    outputs: Sequence[Tensor],
    inputs: Mapping[Tensor, int],
    *,
    loss_of: Collection[Tensor] | None = None,
) -> None:
    """Raise unless `outputs` are proved to keep the rows apart.

    Args:
        inputs: Those that have rows, and the axis.
        loss_of: The parameters, if `outputs` are a loss. It may be a weighted sum of the rows' own.
    """
    if any(isinstance(x.shape[axis], int) for x, axis in inputs.items()):
        return  # the model takes only one row
    proof = Proof({x: Flow(RowAxis(axis)) for x, axis in inputs.items()}, loss_of or ())
    for flow in proof.run(topological(outputs, stop=inputs), outputs):
        if cause := flow.mixed or (flow.pooled if loss_of is None else None):
            raise OrtgradError(
                f"The rows of a batch interact in {cause}, or cannot be proved not to, so no row "
                "has a derivative of its own. Export the model in inference mode, with GroupNorm "
                "or LayerNorm in place of what reads the whole batch, and let a loss be a sum or "
                "a mean over the rows. To run each row alone all the same, fix the batch size at "
                "1 with input_shapes (--input-shape)."
            )
