"""What users write gradient rules with, and loading the rules that are kept in a file."""

import runpy

from gradient_builders.catalogue import Rule, register_gradient
from gradient_builders.core import Context, Tensor, op
from gradient_builders.errors import OrtgradError, quoted
from gradient_builders.status import OperatorStatus
from ortgrad.files import StrPath, as_path
from ortgrad.guard import PROCESS, guarding, protect

__all__ = ["Context", "OperatorStatus", "Rule", "Tensor", "load_rules", "op", "register_gradient"]


def load_rules(path: StrPath) -> None:
    """Run a Python file that calls `register_gradient`. Give only files that you trust."""
    if not as_path(path).is_file():
        raise OrtgradError(f"There is no file of rules at {quoted(path)}. Check the path.")
    with guarding(PROCESS):
        protect(path)
    try:
        runpy.run_path(str(path), run_name="ortgrad_rules")
    except Exception as error:
        raise OrtgradError(
            f"The rules in {quoted(path)} failed to load. {type(error).__name__}: {error}"
        ) from error
