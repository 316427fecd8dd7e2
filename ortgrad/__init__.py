"""Differentiate and train exported ONNX models."""

import importlib
from typing import TYPE_CHECKING, Any

# Names load on first use, so that `ortgrad --help` does not wait for onnx and its runtime.
_HOMES = {
    "GradientGraph": "ortgrad.autodiff.gradient_graph",
    "OrtgradError": "gradient_builders.errors",
    "Rule": "gradient_builders.catalogue",
    "Tensor": "gradient_builders.core",
    "Trainer": "ortgrad.trainer.trainer",
    "optim": "ortgrad.optim",
    "grad": "ortgrad.autodiff.grad",
    "gradient_graph": "ortgrad.autodiff.gradient_graph",
    "losses": "ortgrad.losses",
    "op": "gradient_builders.core",
    "register_gradient": "gradient_builders.catalogue",
}

if TYPE_CHECKING:
    from gradient_builders.catalogue import Rule as Rule
    from gradient_builders.catalogue import register_gradient as register_gradient
    from gradient_builders.core import Tensor as Tensor
    from gradient_builders.core import op as op
    from gradient_builders.errors import OrtgradError as OrtgradError
    from ortgrad import losses as losses
    from ortgrad import optim as optim
    from ortgrad.autodiff.grad import grad as grad
    from ortgrad.autodiff.gradient_graph import GradientGraph as GradientGraph
    from ortgrad.autodiff.gradient_graph import gradient_graph as gradient_graph
    from ortgrad.trainer.trainer import Trainer as Trainer
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'ortgrad' has no attribute {name!r}")
        module = importlib.import_module(_HOMES[name])
        return module if _HOMES[name] == f"ortgrad.{name}" else getattr(module, name)

    def __dir__() -> list[str]:
        return __all__
