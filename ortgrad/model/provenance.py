"""Reading which PyTorch call a node came from, as PyTorch's dynamo exporter records it."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ortgrad.graph.traversal import is_standard
from ortgrad.model.surgery import stored

KIND_KEY = "pkg.torch.export.graph_signature.InputSpec.kind"
FOLDED_FROM_KEY = "pkg.onnxscript.optimizer.folded_from"

_KEY = "pkg.torch.onnx.fx_node"
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = re.compile(r"target=torch\.ops\.aten\.(\w+)\.\w+\]\(args = \((.*)\), kwargs = ")
_SERIAL = re.compile(r"_\d+$")
_QUOTED = re.compile(r"'([^']*)'")

Use = tuple[ir.Node, int]
"""A node, and a position among its inputs."""


class AtenCall(NamedTuple):
    name: str  # such as "embedding", or empty if the file does not say
    arguments: list[str]  # as they were printed, split at every comma

    @property
    def tensors(self) -> list[str]:
        return re.findall(r"%(\w+)", " ".join(self.arguments))


class Declared(NamedTuple):
    kind: str  # "PARAMETER" or "BUFFER"
    name: str  # in the module's state_dict


def aten_call(node: ir.Node) -> AtenCall:
    found = _CALL.search(str(node.metadata_props.get(_KEY, "")))
    return AtenCall(found[1], found[2].split(", ")) if found else AtenCall("", [])


def signature(model: ir.Model) -> dict[str, Declared]:
    """The module's parameters and buffers, by the names that calls have for them."""
    text = model.graph.metadata_props.get(_SIGNATURE_KEY, "")
    found = re.findall(r"(\w*):? ?(PARAMETER|BUFFER) target='([^']*)'", text)
    return {argument or name: Declared(kind, name) for argument, kind, name in found}


def sources(x: ir.Value) -> list[str]:
    """The names of what a stored tensor is, or was folded from, in the module."""
    if folded_from := x.metadata_props.get(FOLDED_FROM_KEY):
        return _QUOTED.findall(folded_from)
    return [x.name or ""] if KIND_KEY in x.metadata_props else []


def module_of(node: ir.Node) -> str | None:
    """The path of the module that made the call. It is the same each time that it is called."""
    scopes = _QUOTED.findall(node.metadata_props.get(_SCOPES_KEY, ""))
    return scopes[-2] if len(scopes) > 1 else None


def is_training_batch_norm(node: ir.Node) -> bool:
    """Whether PyTorch's BatchNorm was training. The exporter writes inference mode regardless."""
    call = aten_call(node)
    return "batch_norm" in call.name and call.arguments[5:6] == ["True"]


def forget_training_mode(node: ir.Node) -> None:
    if is_training_batch_norm(node):
        node.metadata_props[_KEY] = node.metadata_props[_KEY].replace(", True", ", False", 1)


def arguments(model: ir.Model) -> dict[Use, str | None]:
    """Which argument of its call each input of a node stands for, where that is certain.

    The exporter's optimizer merges equal tensors and removes copies, but leaves the calls as they
    were. None is an argument that was left out, and for which the exporter made up a constant.
    """
    calls: defaultdict[object, list[ir.Node]] = defaultdict(list)
    for node in model.graph:
        if text := node.metadata_props.get(_KEY):
            calls[text, (node.name or "").rpartition("/")[0]].append(node)  # files may be joined
    declared = signature(model)
    computed = {y.name for node in model.graph for y in node.outputs if stored(y) is None}
    found: dict[Use, str | None] = {}
    for nodes in calls.values():
        found |= _arguments(nodes, declared, computed)
    return found


def is_merged(y: ir.Value, given: Mapping[Use, str | None]) -> bool:
    """Whether `y` also stands for the result of another call. `given` is from `arguments`."""
    names = {given.get(use) or "" for use in y.uses()} - {y.name}
    return any(_SERIAL.sub("", name) == _SERIAL.sub("", y.name or "") for name in names)


def adapter_sum(y: ir.Value) -> ir.Node | None:
    """The Add that joins an adapter to a layer's result. Edits come from no call."""
    sums = (node for node in y.consumers() if is_standard(node, "Add") and node.inputs[0] is y)
    return next((node for node in sums if _KEY not in node.metadata_props), None)


def _before_adapter(x: ir.Value) -> ir.Value:
    node = x.producer()
    result = node.inputs[0] if node is not None and node.inputs else None
    return result if result is not None and adapter_sum(result) is node else x


def _arguments(
    nodes: Sequence[ir.Node], declared: Collection[str], computed: Collection[str | None]
) -> dict[Use, str | None]:
    call = aten_call(nodes[0])
    operands = {
        (node, position): x
        for node in nodes
        for position, x in enumerate(node.inputs)
        if x is not None
        and _before_adapter(x).producer() not in nodes
        and not is_standard(node, "Shape")
    }

    def paired(uses: Sequence[Use], names: Sequence[str | None]) -> dict[Use, str | None]:
        pairs = dict(zip(uses, names, strict=False))
        agree = (
            operands[use].name == name if name in computed else stored(operands[use]) is not None
            for use, name in pairs.items()
            if name is None or name in computed or name in declared
        )
        return pairs if len(uses) == len(names) and all(agree) else {}

    learned = [use for use, x in operands.items() if stored(x) is not None and sources(x)]
    live = [use for use, x in operands.items() if stored(x) is None]
    others = [name for name in call.tensors if name not in declared]
    if len(others) == 1 == len({operands[use] for use in live}):  # as in x * sigmoid(x)
        others *= len(live)
    found = paired(learned, [name for name in call.tensors if name in declared])
    found |= paired(live, others)
    if len(found) < len(learned) + len(live):
        # Then a weight has passed another call on its way, or an argument was left out.
        given = [name or None for name in re.findall(r"%(\w+)|None", " ".join(call.arguments))]
        uses = [use for use in operands if len(nodes) == 1 or use in learned or use in live]
        if len(nodes) == 1:
            given = [*given, *[None] * len(uses)][: len(uses)]
        found = paired(uses, given) or found
    return found
