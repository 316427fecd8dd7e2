"""Which forms each operator has."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from gradient_builders.core import DeviceKind, Node, Tensor
from ortgrad.compiler.options import CompileOptions

Form = Callable[[Node, CompileOptions], Sequence[Tensor] | None]
"""Gives what to use for a node's outputs, or None where it does not fit."""

_forms: defaultdict[tuple[str, DeviceKind | None], list[Form]] = defaultdict(list)


def form(*operators: str, kernels: DeviceKind | None = None) -> Callable[[Form], Form]:
    """Register a form. One that launches `kernels` is tried first, where those may be used."""

    def register(function: Form) -> Form:
        for operator in operators:
            _forms[operator, kernels].append(function)
        return function

    return register


def forms_of(node: Node, options: CompileOptions) -> list[Form]:
    native = _forms.get((node.operator, options.target), []) if options.kernels else []
    return native + _forms.get((node.operator, None), [])
