"""What rules are written with. docs/architecture.md tells how the pieces fit."""

from gradient_builders.core.broadcast import unbroadcast
from gradient_builders.core.context import Context, NodeContext, PatternContext
from gradient_builders.core.control import COMPOSITE, composite, cond, loop, scan
from gradient_builders.core.node import Body, Node, emitting, nested, topological
from gradient_builders.core.ops import (
    arange,
    constant,
    full,
    ones_like,
    op,
    placeholder,
    scalar,
    vector,
    weight,
    zeros_like,
)
from gradient_builders.core.partial import Partial, Piece, SparseRows, add_at, scatter_add
from gradient_builders.core.registry import Rule, gradient, lowering, no_gradient, pattern, upgrade
from gradient_builders.core.rewrite import Rewriter, replay
from gradient_builders.core.spec import Array, DataType, Spec
from gradient_builders.core.targets import DeviceKind, Target
from gradient_builders.core.tensor import END, Size, Tensor

__all__ = [
    "COMPOSITE",
    "END",
    "Array",
    "Body",
    "Context",
    "DataType",
    "DeviceKind",
    "Node",
    "NodeContext",
    "Partial",
    "PatternContext",
    "Piece",
    "Rewriter",
    "Rule",
    "Size",
    "SparseRows",
    "Spec",
    "Target",
    "Tensor",
    "add_at",
    "arange",
    "composite",
    "cond",
    "constant",
    "emitting",
    "full",
    "gradient",
    "loop",
    "lowering",
    "nested",
    "no_gradient",
    "ones_like",
    "op",
    "pattern",
    "placeholder",
    "replay",
    "scalar",
    "scan",
    "scatter_add",
    "topological",
    "unbroadcast",
    "upgrade",
    "vector",
    "weight",
    "zeros_like",
]
