"""Which weights `train` and `freeze` leave to be trained."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

import onnx_ir as ir

from gradient_builders.core import nested
from gradient_builders.errors import OrtgradError
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Patterns, as_patterns, select
from ortgrad.model.edits import EditedModel
from ortgrad.model.edits.layers import find_layers
from ortgrad.model.parameters import find_parameters, is_made_up
from ortgrad.model.provenance import sources

_QUANTIZED_REMEDY = (
    "Add LoRA adapters (--lora 8), or train a QDQ file's integer weights with qat (--qat)."
)


@dataclass(frozen=True)
class Choice:
    """The weights to train.

    Attributes:
        inferred: The weights that are trained, or frozen, although no pattern matches their name.
    """

    trained: list[str]
    inferred: set[str]


def choose_parameters(
    model: EditedModel, train: Patterns | None, freeze: Patterns | None
) -> Choice:
    """New LoRA adapters and a new head train together with whatever `train` lists.

    If `train` matches an adapter, only its matches among the adapters train, and likewise for the
    head. Inputs that were made weights are trained whatever `train` says.
    """
    floats = [name for name, x in model.graph.weights.items() if x.is_float]
    found, added = find_parameters(model.graph), model.added
    named, renamed = (set(found), set()) if train is None else _matches(model, train, found, floats)
    frozen, renamed_frozen = _matches(model, freeze or (), found, floats)
    implied = {
        name
        for part in (added.adapters, added.head, added.beside)
        if named.isdisjoint(part)
        for name in part
        if name in added.untrained and name not in frozen
    }
    picked = (named | renamed | implied | {*added.inputs}) - frozen - renamed_frozen
    if not picked:
        reason = "train and freeze leave none" if found else "the model has no parameters"
        raise OrtgradError(
            f"There is nothing to train: {reason}. `ortgrad inspect` lists the model's weights, "
            "and train (--train) can name any of them."
            + f" {_QUANTIZED_REMEDY}"
            * (not found and is_mostly_quantized(model.graph))
        )
    inferred = implied | (renamed - named) | (renamed_frozen - frozen)
    return Choice([name for name in floats if name in picked], inferred)


def quantization_objection(model: EditedModel) -> str | None:
    """Why not to train the parameters of a model to which nothing has been added."""
    added = model.added
    if (
        added.adapters
        or added.beside
        or added.head
        or added.inputs
        or not is_mostly_quantized(model.graph)
    ):
        return None
    return (
        "Most of the model's layers are quantized, and so frozen: only its norms, biases and the "
        f'like would train. {_QUANTIZED_REMEDY} To train only those, pass train="*" (--train "*").'
    )


def is_mostly_quantized(model: Graph) -> bool:
    if not any(x.dtype.is_integer() and x.dtype.bitwidth <= 8 for x in model.weights.values()):
        return False
    stored = [layer.weight.const_value for layer in find_layers(model.source_model)]
    return 2 * sum(data is not None and data.dtype.bitwidth <= 8 for data in stored) > len(stored)


def _matches(
    model: EditedModel, patterns: Patterns, parameters: list[str], floats: list[str]
) -> tuple[set[str], set[str]]:
    """The weights that match, and those that would if the exporter had not renamed them.

    A glob tries the parameters, then the nodes that read them, and then the other weights. The
    name of a tied copy stands for its original.
    """
    what, chosen, renamed = "float weight of the model", set[str](), set[str]()
    given = as_patterns(patterns, what)
    tied = {copy.name: copy.original for copy in model.tied}
    parameters, floats = [*parameters, *tied], [*floats, *tied]
    readers = _readers(model.graph, parameters) if given else []
    former = _former_names(model.graph, readers)
    for pattern in given:
        by_node = {name for node, name in readers if "/" in pattern and fnmatchcase(node, pattern)}
        by_name = any(fnmatchcase(name, pattern) for name in parameters)
        by_former = {name for was, name in former if fnmatchcase(was, pattern)}
        if by_node and not by_name:
            chosen |= by_node
        elif by_name or not by_former or pattern in floats:
            chosen.update(
                select(pattern, floats, what, globs_over=parameters if by_name else floats)
            )
        renamed |= by_former
    return {tied.get(name, name) for name in chosen}, {tied.get(name, name) for name in renamed}


def _former_names(model: Graph, readers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """What PyTorch called each weight that an exporter has renamed, and its name now."""
    found = []
    for node, name in readers:
        origin = model.origins.get(name)
        if isinstance(origin, ir.Value) and (recorded := sources(origin)):
            found += [(was, name) for was in recorded if was != name]
        elif "onnx::" in name and is_made_up(name) and "/" in node:
            module = node.rpartition("/")[0].strip("/").replace("/", ".")
            found.append((f"{module}.{'weight' if model.tensors[name].rank > 1 else 'bias'}", name))
    return found


def _readers(model: Graph, weights: list[str]) -> list[tuple[str, str]]:
    """The names of a node and of a weight that it reads."""
    names = {model.tensors[name]: name for name in weights}
    return [
        (node.name, names[x]) for node in nested(model.nodes) for x in node.inputs if x in names
    ]
