"""What `inspect` tells of an export."""

from collections.abc import Sequence

from gradient_builders.errors import quoted
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import listing
from ortgrad.model.batch_norms import folded_batch_norms
from ortgrad.model.modes import recorded_in_training
from ortgrad.model.tie import Copy
from ortgrad.model.untie import Parted


def repair_notes(
    graph: Graph, tied: Sequence[Copy], parted: Parted, detached: Sequence[str]
) -> list[str]:
    """A note for each repair that is made by default, with the option that turns it off."""
    notes = [
        f"{quoted(copy.name)} is a{' transposed' * copy.transposed} copy of "
        f"{quoted(copy.original)}. They train as one, unless tie=False (--no-tie)."
        for copy in tied
    ]
    if parted:
        notes.append(
            f"The exporter merged equal weights into {listing(dict.fromkeys(parted.values()))}. "
            "They train apart, unless untie=False (--no-untie)."
        )
    if recorded_in_training(graph):
        notes.append(
            "BatchNorm was in training mode, though the exporter wrote it in inference mode. It "
            'trains so, unless batch_norm="frozen" (--batch-norm frozen).'
        )
    if detached:
        notes.append(
            f"PyTorch detached {listing(detached)}. No gradient passes there, unless detach=False "
            "(--no-detach)."
        )
    return notes


def exporter_notes(graph: Graph) -> list[str]:
    """A note for each thing that a second export, or an option, would improve."""
    notes = []
    if folded_batch_norms(graph.source_model):
        notes.append(
            "The exporter seems to have folded BatchNorm into the layers before it, so its "
            "statistics stay frozen. Use a small learning rate. Or export again with "
            "optimize=False (with dynamo=False, do_constant_folding=False), and pass "
            'batch_norm="update" (--batch-norm update).'
        )
    if (images := _images_of_open_size(graph)) is not None:
        notes.append(
            f"The input {quoted(images)} leaves its height and width open, so without native "
            "kernels convolutions take slower gradients. If all images have one size, pass "
            "input_shapes (--input-shape)."
        )
    return notes


def _images_of_open_size(graph: Graph) -> str | None:
    for name, x in graph.inputs.items():
        # Axis 2 is spatial, whether the channels come first or last.
        if len(shape := x.spec.shape or ()) == 4 and not isinstance(shape[2], int):
            return name if any(node.op_type == "Conv" for node in graph.nodes) else None
    return None
