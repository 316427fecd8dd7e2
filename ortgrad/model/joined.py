"""An encoder's and a decoder's files as one model, and that model as those files again.

The joined model holds every file's nodes, so edits and export treat it as they do any other.
Each name starts with its file's role, such as `encoder/`, but for those of the inputs and outputs
that training uses.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from gradient_builders.core.schemas import canonical_opsets
from gradient_builders.errors import OrtgradError
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer, listing
from ortgrad.settings.stored import METADATA_KEYS

ENCODER, DECODER = "encoder", "decoder"

# What a decoder reads of the encoder's: its output, and the mask of its input.
_FROM_ENCODER = {
    "encoder_hidden_states": f"{ENCODER}/last_hidden_state",
    "encoder_attention_mask": "attention_mask",
}
_DECODER_IDS = "input_ids"
_DECODER_OWN = _DECODER_IDS, "attention_mask"  # Transformers calls them decoder_input_ids and so on


class _Part:
    """One file. Its tensors are given by their names in the joined model.

    Attributes:
        header: The file without its nodes, weights, inputs and outputs.
        inputs: The declared shape of each input.
        names: What the file calls each tensor.
    """

    def __init__(self, model: ir.Model, names: Mapping[str, str]) -> None:
        self.header, self.names = model, names
        self.inputs = {x.name or "": x.shape for x in model.graph.inputs}
        self.outputs = [y.name or "" for y in model.graph.outputs]


class Joined:
    """Consumes `models`. Roles other than encoder and decoder are variants of the decoder."""

    def __init__(self, models: Mapping[str, ir.Model]) -> None:
        _check(models)
        names = {role: _prefix(role, model) for role, model in models.items()}
        decoder = models[DECODER].graph
        self._followers = [role for role in models if role not in (ENCODER, DECODER)]
        for role in self._followers:
            names[role] |= _share(models[role].graph, decoder, names[role], names[DECODER])
        self._parts = {role: _Part(model, names[role]) for role, model in models.items()}
        self.model = _in_one_graph(models)
        _connect(self.model.graph)
        _copy_settings(models[DECODER], self.model)

    def trained_part(self, graph: Graph) -> Graph:
        """From the encoder's inputs to the decoder's outputs. The other files only follow."""
        others = tuple(f"{role}/" for role in self._followers)
        return replace(
            graph,
            inputs={name: x for name, x in graph.inputs.items() if not name.startswith(others)},
            outputs={name: graph.outputs[name] for name in self._parts[DECODER].outputs},
            tensors={
                name: x
                for name, x in graph.tensors.items()
                if x.data is not None or not name.startswith(others)
            },
        )

    def split(self, model: ir.Model) -> dict[str, ir.Model]:
        """The files of `self.model`, or of a changed copy of it."""
        files = {role: _extract(role, part, model) for role, part in self._parts.items()}
        _copy_settings(model, files[DECODER])
        return files


def _copy_settings(source: ir.Model, model: ir.Model) -> None:
    """The decoder's metadata holds those of the whole model."""
    for key in METADATA_KEYS:
        if key in source.metadata_props:
            model.metadata_props[key] = source.metadata_props[key]
        else:
            model.metadata_props.pop(key, None)


def _check(models: Mapping[str, ir.Model]) -> None:
    versions: dict[str, int] = {}
    for model in models.values():
        for domain, version in canonical_opsets(model.opset_imports).items():
            if versions.setdefault(domain, version) != version:
                raise OrtgradError(
                    f"The model's files have the opsets {versions[domain]} and {version}. "
                    "Export them together, with one opset."
                )
    if sum(bool(model.functions) for model in models.values()) > 1:
        raise OrtgradError(
            "The model's files each define functions, whose names may clash. "
            "Inline them first, with onnx.inliner."
        )
    wanted = {
        ENCODER: ({"last_hidden_state"}, models[ENCODER].graph.outputs),
        DECODER: ({"encoder_hidden_states", _DECODER_IDS}, models[DECODER].graph.inputs),
    }
    for role, (names, values) in wanted.items():
        if missing := names - {value.name for value in values}:
            raise OrtgradError(
                f"The {role} has no {listing(sorted(missing), 'or')}, by which the files are "
                "joined. Export the model with Optimum, or name one .onnx file."
            )


def _prefix(role: str, model: ir.Model) -> dict[str, str]:
    """Rename the model's tensors and nodes. Returns each tensor's former name."""
    main = model.graph
    inputs = {x for x in main.inputs if not x.is_initializer()}
    plain = {ENCODER: inputs, DECODER: {*inputs, *main.outputs}}.get(role, set())
    prefixed = {name: f"decoder_{name}" for name in _DECODER_OWN if role == DECODER}
    unique, former = Namer(), {}  # the branches of an If use the same names
    for x in _values(main):
        name = x.name or ""
        x.name = unique(prefixed.get(name, name) if x in plain else f"{role}/{name}")
        former[x.name] = name
    for node in main.all_nodes():
        node.name = node.name and _scope(role, node.name) + node.name
    return former


def _values(main: ir.Graph) -> Iterator[ir.Value]:
    for graph in (main, *main.subgraphs()):
        made = (y for node in graph for y in node.outputs if y.name)
        yield from dict.fromkeys((*graph.inputs, *graph.initializers.values(), *made))


def _scope(role: str, node: str) -> str:
    """All forms of the decoder get the same, so that a layer has one name, and one adapter."""
    scope = ENCODER if role == ENCODER else DECODER
    return f"/{scope}" if node.startswith("/") else f"{scope}/"


def _share(
    graph: ir.Graph, decoder: ir.Graph, names: Mapping[str, str], theirs: Mapping[str, str]
) -> dict[str, str]:
    """Let `graph` read the decoder's weights in place of its own equal ones, and name those.

    Exporters number most weights anew in each file, so names only decide among equals.
    """
    by_contents = defaultdict(list)
    for x in decoder.initializers.values():
        by_contents[_contents(x)].append(x)
    shared = {}
    for name, x in list(graph.initializers.items()):
        equals = by_contents[_contents(x)]
        if len(equals) > 1:
            equals = [y for y in equals if theirs[y.name or ""].startswith(names[name])]
        if len(equals) == 1 and not x.is_graph_input() and not x.is_graph_output():
            x.replace_all_uses_with(equals[0])
            del graph.initializers[name]
            shared[equals[0].name or ""] = names[name]
    return shared


def _contents(x: ir.Value) -> object:
    data = x.const_value
    assert data is not None
    raw = data.tobytes()
    return data.dtype, tuple(data.shape.numpy()), zlib.crc32(raw), raw[:64]


def _in_one_graph(models: Mapping[str, ir.Model]) -> ir.Model:
    whole = ir.Graph([], [], nodes=[], name="joined")
    for model in models.values():
        graph = model.graph
        inputs, outputs, nodes = list(graph.inputs), list(graph.outputs), list(graph)
        weights = list(graph.initializers.values())
        for held in (graph.inputs, graph.outputs, graph.initializers):
            held.clear()
        graph.remove(nodes)
        whole.inputs.extend(inputs)
        whole.initializers.update({x.name or "": x for x in weights})
        whole.extend(nodes)
        whole.outputs.extend(outputs)
        whole.opset_imports.update(graph.opset_imports)
        for key, text in graph.metadata_props.items():  # such as the list of a module's parameters
            whole.metadata_props[key] = whole.metadata_props.get(key, "") + text
    return ir.Model(
        whole,
        ir_version=max(model.ir_version for model in models.values()),
        producer_name=models[ENCODER].producer_name,  # merging decoders overwrites theirs
        functions=[function for model in models.values() for function in model.functions.values()],
    )


def _connect(graph: ir.Graph) -> None:
    values = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for name, source in _FROM_ENCODER.items():
        if name in values and source in values:
            graph.inputs.remove(x := values[name])
            node = ir.Node("", "Identity", [values[source]], name=name)
            graph.append(node)
            x.replace_all_uses_with(y := node.outputs[0])
            y.name, y.type, y.shape = name, x.type, x.shape
    # Equal names mean equal sizes, and each file may call its own length "sequence_length".
    batch = graph.inputs[0].shape[0] if graph.inputs[0].shape else None
    for name in _DECODER_OWN:
        if (ids := values.get(f"decoder_{name}")) and ids.shape and len(ids.shape) == 2:
            rows, length = ids.shape
            ids.shape = ir.Shape(
                [
                    rows if isinstance(rows, int) else batch,
                    length if isinstance(length, int) else f"decoder_{name}_length",
                ]
            )
    graph.sort()


def _extract(role: str, part: _Part, joined: ir.Model) -> ir.Model:
    header = part.header
    graph = ir.convenience.extract(joined.graph, list(part.inputs), part.outputs)
    for x, shape in zip(graph.inputs, part.inputs.values(), strict=True):
        x.shape = shape
    order = {name: position for position, name in enumerate(part.names)}
    for name in sorted(graph.initializers, key=lambda name: (order.get(name, len(order)), name)):
        graph.register_initializer(graph.initializers.pop(name))
    for x in _values(graph):
        x.name = part.names.get(x.name or "", x.name)
    for node in graph.all_nodes():
        node.name = node.name and node.name.removeprefix(_scope(role, node.name))
    model = header.clone()
    model.graph = graph
    graph.name, graph.doc_string = header.graph.name, header.graph.doc_string
    for own, original in (
        (graph.opset_imports, header.graph.opset_imports),
        (graph.metadata_props, header.graph.metadata_props),
    ):
        own.clear()
        own.update(original)  # type: ignore[arg-type]
    return model
