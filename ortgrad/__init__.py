"""Differentiate and train exported ONNX models.

docs/api.md lists the public names. Everything else is private, and may change in any release.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ortgrad.version import __version__ as __version__

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before anything imports the runtime

# Names load on first use, so that `ortgrad --help` does not wait for onnx and its runtime.
_HOMES = {
    "Arrays": "ortgrad.trainer.arrays",
    "Backward": "ortgrad.function.function",
    "Context": "gradient_builders.core",
    "Converted": "ortgrad.artifacts.convert",
    "Diagnosis": "ortgrad.runtime",
    "DivergedError": "ortgrad.trainer.stepper",
    "Export": "ortgrad.trainer.export",
    "Finding": "ortgrad.check.report",
    "Function": "ortgrad.function.function",
    "GradientCheck": "ortgrad.check.report",
    "GradientCheckError": "ortgrad.check.report",
    "GradientGraph": "ortgrad.autodiff.gradient_graph",
    "Head": "ortgrad.model.edits",
    "Inspection": "ortgrad.autodiff.inspection",
    "LoRA": "ortgrad.model.edits",
    "OperatorStatus": "gradient_builders.status",
    "OrtgradError": "gradient_builders.errors",
    "Profile": "ortgrad.runtime",
    "Rule": "gradient_builders.catalogue",
    "Tensor": "gradient_builders.core",
    "Trainer": "ortgrad.trainer.trainer",
    "WeightInfo": "ortgrad.autodiff.inspection",
    "callbacks": "ortgrad.callbacks",
    "check_gradients": "ortgrad.check.gradients",
    "check_loadable": "ortgrad.check.gradients",
    "convert": "ortgrad.artifacts.convert",
    "diagnose": "ortgrad.runtime",
    "export_state": "ortgrad.artifacts.convert",
    "find_classes": "ortgrad.data.classes",
    "find_toolchain": "ortgrad.compiler.kernels.toolchain",
    "grad": "ortgrad.autodiff.grad",
    "gradient_graph": "ortgrad.autodiff.gradient_graph",
    "hessian": "ortgrad.autodiff.transforms",
    "hvp": "ortgrad.autodiff.transforms",
    "inspect": "ortgrad.autodiff.inspection",
    "jacobian": "ortgrad.autodiff.transforms",
    "jvp": "ortgrad.autodiff.transforms",
    "load_rules": "ortgrad.rule_files",
    "losses": "ortgrad.losses",
    "metrics": "ortgrad.metrics",
    "op": "gradient_builders.core",
    "operators": "ortgrad.autodiff.inspection",
    "optim": "ortgrad.optim",
    "preview": "ortgrad.data.sources",
    "protect_files": "ortgrad.files",
    "register_gradient": "gradient_builders.catalogue",
    "testing": "ortgrad.testing",
    "vmap": "ortgrad.autodiff.transforms",
}

if TYPE_CHECKING:
    from gradient_builders.catalogue import Rule as Rule
    from gradient_builders.catalogue import register_gradient as register_gradient
    from gradient_builders.core import Context as Context
    from gradient_builders.core import Tensor as Tensor
    from gradient_builders.core import op as op
    from gradient_builders.errors import OrtgradError as OrtgradError
    from gradient_builders.status import OperatorStatus as OperatorStatus
    from ortgrad import callbacks as callbacks
    from ortgrad import losses as losses
    from ortgrad import metrics as metrics
    from ortgrad import optim as optim
    from ortgrad import testing as testing
    from ortgrad.artifacts.convert import Converted as Converted
    from ortgrad.artifacts.convert import convert as convert
    from ortgrad.artifacts.convert import export_state as export_state
    from ortgrad.autodiff.grad import grad as grad
    from ortgrad.autodiff.gradient_graph import GradientGraph as GradientGraph
    from ortgrad.autodiff.gradient_graph import gradient_graph as gradient_graph
    from ortgrad.autodiff.inspection import Inspection as Inspection
    from ortgrad.autodiff.inspection import WeightInfo as WeightInfo
    from ortgrad.autodiff.inspection import inspect as inspect
    from ortgrad.autodiff.inspection import operators as operators
    from ortgrad.autodiff.transforms import hessian as hessian
    from ortgrad.autodiff.transforms import hvp as hvp
    from ortgrad.autodiff.transforms import jacobian as jacobian
    from ortgrad.autodiff.transforms import jvp as jvp
    from ortgrad.autodiff.transforms import vmap as vmap
    from ortgrad.check.gradients import check_gradients as check_gradients
    from ortgrad.check.gradients import check_loadable as check_loadable
    from ortgrad.check.report import Finding as Finding
    from ortgrad.check.report import GradientCheck as GradientCheck
    from ortgrad.check.report import GradientCheckError as GradientCheckError
    from ortgrad.compiler.kernels.toolchain import find_toolchain as find_toolchain
    from ortgrad.data.classes import find_classes as find_classes
    from ortgrad.data.sources import preview as preview
    from ortgrad.files import protect_files as protect_files
    from ortgrad.function.function import Backward as Backward
    from ortgrad.function.function import Function as Function
    from ortgrad.model.edits import Head as Head
    from ortgrad.model.edits import LoRA as LoRA
    from ortgrad.rule_files import load_rules as load_rules
    from ortgrad.runtime import Diagnosis as Diagnosis
    from ortgrad.runtime import Profile as Profile
    from ortgrad.runtime import diagnose as diagnose
    from ortgrad.trainer.arrays import Arrays as Arrays
    from ortgrad.trainer.export import Export as Export
    from ortgrad.trainer.stepper import DivergedError as DivergedError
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
