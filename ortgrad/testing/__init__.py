"""Regression tests of a model's outputs, gradients and training. See docs/regression-tests.md."""

from ortgrad.testing.comparing import compare
from ortgrad.testing.findings import Difference, Parting, Unmatched
from ortgrad.testing.recording import record
from ortgrad.testing.report import Comparison, RegressionError

__all__ = [
    "Comparison",
    "Difference",
    "Parting",
    "RegressionError",
    "Unmatched",
    "compare",
    "record",
]
