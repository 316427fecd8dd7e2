"""The forms in which a node can run. A rule states a derivative, and this chooses among them."""

import importlib
import pkgutil
from collections.abc import Sequence

from gradient_builders.core import COMPOSITE, Node, Tensor
from gradient_builders.core.rewrite import inlined
from ortgrad.compiler.forms.registry import form, forms_of
from ortgrad.compiler.options import CompileOptions

__all__ = ["form", "lowered"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def lowered(node: Node, options: CompileOptions) -> Sequence[Tensor] | None:
    """The best form of `node`, or None to keep it. A composite falls back on its definition.

    A form that gives the node's own outputs keeps it for a later pass.
    """
    for candidate in forms_of(node, options):
        if (outputs := candidate(node, options)) is not None:
            return None if outputs is node.outputs else outputs
    return inlined(node) if node.domain == COMPOSITE else None
