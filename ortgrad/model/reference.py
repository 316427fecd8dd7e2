"""The model as it was loaded, which preference losses measure the trained one against."""

from collections.abc import Collection

from gradient_builders.core import Rewriter, Tensor, weight
from ortgrad.graph.graph import Graph
from ortgrad.model.edits import EditedModel
from ortgrad.model.edits.branches import Branch, without_adapters


def reference_of(model: EditedModel, trained: Collection[str]) -> Graph:
    """A view in inference mode that reads no `trained` weight, and shares all the frozen ones.

    Adapters that start at zero are off. Any other trained weight keeps its first value, so the
    first call must come before a trainer takes the weights over. Where nothing trains, all
    adapters are off, since they are what is being judged.
    """
    if not trained:
        return model.inference(adapters=False)
    weights, first = model.graph.weights, dict[Tensor, Tensor]()
    for name in trained:
        data = weights[name].data
        assert data is not None
        first[weights[name]] = model.initial.setdefault(name, weight(f"reference/{name}", data))

    def is_new(branch: Branch) -> bool:
        ups = (first.get(weights[pair.up], weights[pair.up]).data for pair in branch.pairs)
        return not any(up is None or up.numpy().any() for up in ups)

    graph = without_adapters(model.inference(), [*filter(is_new, model.branches)])
    return graph.rewritten(Rewriter(first, exact=True))
