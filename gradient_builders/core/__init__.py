"""What rules are written with. docs/architecture.md tells how the pieces fit."""

# Every name that is imported here is exported.
# mypy: implicit-reexport
# ruff: noqa: F401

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
from gradient_builders.core.targets import DeviceKind, DeviceTarget
from gradient_builders.core.tensor import END, Size, Tensor
