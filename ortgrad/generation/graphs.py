"""The graphs that generation runs: an encoder, a pass over the prompt, and a step."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from gradient_builders.core import Node, Rewriter, Spec, Tensor, full, op, placeholder, replay
from gradient_builders.core.node import producer
from gradient_builders.errors import OrtgradError
from ortgrad.compiler.narrow import narrowed_graph
from ortgrad.generation.fused import cached_view
from ortgrad.graph.graph import Graph
from ortgrad.graph.lookups import table_sizes
from ortgrad.graph.names import listing
from ortgrad.model.edits import EditedModel
from ortgrad.model.edits.caches import SWITCH
from ortgrad.settings.configs import Configs
from ortgrad.step.options import TaskOptions

LOGITS, ENCODED = "logits", "encoder_hidden_states"
IDS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"

_ROLES = IDS, MASK, POSITIONS, "token_type_ids", "cache_position", "num_logits_to_keep"


@dataclass(frozen=True)
class Cache:
    """An input that carries something from one token to the next.

    Attributes:
        present: The output that has its next value.
        shape: With 0 for the rows and for time.
        kind: "slots" are GroupQueryAttention's, where each row fills its own from the left.
            "appended" grows by one for all rows, so short rows are padded on the left. A "state"
            is replaced whole, and a "constant" (keys and values of an encoder's output) stays.
    """

    present: str
    shape: tuple[int, ...]
    kind: Literal["slots", "appended", "state", "constant"]
    row_axis: int
    time_axis: int | None


@dataclass(frozen=True)
class Graphs:
    """`prompt` and `step` give the last position's logits, or all where the length is fixed.

    Attributes:
        step: None without a KV cache. It is `prompt` itself, unless the file has two branches.
        roles: The name of the decoder's input for each of Transformers' keywords.
        is_ragged: Whether rows of different lengths can share a step.
        boundary: The length past which the model takes other rotary tables (LongRoPE).
    """

    encoder: Graph | None
    prompt: Graph
    step: Graph | None
    caches: Mapping[str, Cache]
    roles: Mapping[str, str]
    is_ragged: bool
    boundary: int | None


def has_decoder(model: Graph) -> bool:
    return f"decoder_{IDS}" in model.inputs


def graphs_of(
    model: EditedModel, options: TaskOptions, state: Mapping[str, Tensor], *, fused: bool
) -> Graphs:
    """`state` has an input for each weight that is being trained."""
    if Configs(model.files).is_a("ForMaskedLM", "ForPreTraining"):
        raise OrtgradError(
            "The model fills in masked tokens, so it cannot generate. Use Trainer.predict."
        )
    view = cached_view(model, options.gradients, fused=fused)
    attention = [n for n in view.source_model.graph.all_nodes() if _is_grouped_attention(n)]
    caches = _caches(view, {x.name for node in attention for x in node.inputs[3:5] if x})
    if not caches:
        view = model.inference()
    inputs = {n: x for n, x in view.inputs.items() if n not in caches and n != SWITCH}
    roles = _roles(inputs, is_decoder=has_decoder(view))
    logits = _logits(view, inputs[roles[IDS]], options.output)
    if not isinstance(inputs[roles[IDS]].shape[1], int) and logits.rank == 3:
        logits = op.Gather(logits, -1, axis=1)

    known = {view.tensors[n]: x.cast(view.tensors[n].dtype) for n, x in state.items()}
    inputs, encoder = {**view.inputs, **state}, None
    if has_decoder(view) and (encoded := view.tensors.get(ENCODED)) is not None and encoded.node:
        encoder = Graph(inputs, {ENCODED: encoded}, source=view.source).rewritten(Rewriter(known))
        known[encoded] = placeholder(Spec(encoded.dtype, encoded.spec.shape), ENCODED)
        inputs = {**inputs, ENCODED: known[encoded]}

    def decoder(written: Sequence[Cache], *, is_step: bool) -> Graph:
        outputs = {LOGITS: logits} | {x.present: view.outputs[x.present] for x in written}
        replaced = dict(known)
        if (switch := view.inputs.get(SWITCH)) is not None:
            replaced[switch] = full([1] * len(switch.spec.shape or ()), is_step, switch.dtype)
        graph = Graph(inputs, outputs, source=view.source).rewritten(Rewriter(replaced, _taken))
        return narrowed_graph(graph, options.gradients.book)

    step = prompt = decoder([*caches.values()], is_step=False)
    if SWITCH in view.inputs:
        step = decoder([x for x in caches.values() if x.kind != "constant"], is_step=True)
    is_ragged = _is_ragged(caches, roles, attention)
    boundary = min(filter(None, map(_boundary, prompt.nodes)), default=None)
    return Graphs(encoder, prompt, step if caches else None, caches, roles, is_ragged, boundary)


def _is_grouped_attention(node: ir.Node) -> bool:
    return node.op_type == "GroupQueryAttention"


def _caches(view: Graph, slots: set[str | None]) -> dict[str, Cache]:
    """Empty unless all are understood, and the model takes any length. Then it recomputes."""
    found = {}
    for name, x in view.inputs.items():
        if not name.startswith("past"):
            continue
        names = (re.sub(past, "present", name) for past in ("^past(_key_values?)?", "^past"))
        if not (present := next(filter(view.outputs.__contains__, names), None)) or not x.has_rank:
            return {}
        sizes = list(x.shape)
        for axis, size in enumerate((view.outputs[present].spec.shape or ())[: len(sizes)]):
            sizes[axis] = size if isinstance(size, int) and axis else sizes[axis]
        free = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
        is_constant = "encoder" in name
        if len(free) not in (1, 2) or (is_constant and SWITCH not in view.inputs):
            return {}
        shape = tuple(size if isinstance(size, int) else 0 for size in sizes)
        if sizes[free[0]] != view.batch_size and free[0]:
            if len(free) == 2:
                return {}
            free = [0, *free]  # the number of rows is fixed
        cache = Cache(present, shape, "state", free[0], None)
        if is_constant:
            cache = replace(cache, kind="constant")
        elif len(free) == 2:
            cache = replace(cache, kind="slots" if name in slots else "appended", time_axis=free[1])
        found[name] = cache
    ids = view.inputs.get(f"decoder_{IDS}", view.inputs.get(IDS))
    rows, length = (ids is not None and ids.spec.shape) or (None, None)
    is_fixed = isinstance(length, int) or (isinstance(rows, int) and rows > 1)
    return {} if is_fixed else found


def _roles(inputs: Mapping[str, Tensor], *, is_decoder: bool) -> dict[str, str]:
    prefix = "decoder_" if is_decoder else ""
    roles = {role: prefix + role for role in _ROLES if prefix + role in inputs}
    if is_decoder and "cache_position" in inputs:
        roles["cache_position"] = "cache_position"
    if len(inputs) == 1:
        roles = {IDS: next(iter(inputs))}
    unknown = [] if is_decoder else [name for name in inputs if name not in roles.values()]
    ids = inputs.get(roles.get(IDS, ""))
    if unknown or ids is None or ids.is_float or len(ids.spec.shape or ()) != 2:
        raise OrtgradError(
            f"The model takes {listing(unknown or inputs)}, and generation gives it token ids as "
            f"{listing(_ROLES[:3])}. Give a language model, or an encoder with its decoder."
        )
    return roles


def _logits(view: Graph, ids: Tensor, output: str | None) -> Tensor:
    name = output or (LOGITS if LOGITS in view.outputs else next(iter(view.outputs)))
    y = view.outputs.get(name, view.tensors.get(name))
    shape = (y is not None and y.is_float and y.spec.shape) or ()
    # A classifier or an encoder also maps tokens to vectors, but these are no vocabulary's.
    size, tokens = shape[-1] if shape else None, table_sizes(view.nodes).get(ids, 0)
    fits = not isinstance(size, int) or size >= 0.9 * tokens  # some tokens are only ever read
    if y is None or len(shape) not in (2, 3) or not fits:
        raise OrtgradError(
            f"The output {listing([name])} has no score for each token of the vocabulary, so the "
            "model cannot generate. Give a language model with its last layer."
        )
    return y


def _taken(node: Node, _original: Node) -> list[Tensor] | None:
    """The branch of an If whose condition is known."""
    if node.operator != "If" or (condition := node.input().value) is None:
        return None
    return replay(node.attrs["then_branch" if condition.item() else "else_branch"], ())


def _boundary(node: Node) -> int | None:
    """The file chooses a table by the length, or for DirectML by the highest position."""
    test = producer(node.input(), "Greater") if node.operator == "If" else None
    if node.operator == "GreaterOrEqual" and producer(node.input(), "ReduceMax"):
        test = node
    limit = test.input(1).value if test else None
    return int(limit.item()) if limit is not None and limit.size == 1 else None


def _is_ragged(
    caches: Mapping[str, Cache], roles: Mapping[str, str], attention: Sequence[ir.Node]
) -> bool:
    """The model must take each row's length and position from its inputs, not from a shape."""
    kinds = {cache.kind for cache in caches.values()} & {"slots", "appended"}
    if MASK not in roles or len(kinds) != 1:
        return False
    if kinds == {"appended"}:
        return POSITIONS in roles
    rotates = any(node.attributes.get_int("do_rotary") for node in attention)
    for node in attention:
        lengths, *_, positions, bias = (*node.inputs, *[None] * 11)[5:11]
        if bias or (positions and POSITIONS not in roles) or not _is_a_sum(lengths):
            return False
    return rotates or POSITIONS in roles


def _is_a_sum(x: ir.Value | None) -> bool:
    node = x.producer() if x else None
    return bool(node and node.inputs and (node.op_type == "ReduceSum" or _is_a_sum(node.inputs[0])))
