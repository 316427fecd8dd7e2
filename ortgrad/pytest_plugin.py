"""The fixture `ortgrad_regression` and the flag `--ortgrad-record`. See docs/regression-tests.md.

pytest loads this in every run where ortgrad is installed, so it imports nothing else until a test
uses the fixture.
"""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import pytest

if TYPE_CHECKING:
    from ortgrad.graph.read import ModelLike
    from ortgrad.testing.options import Inputs, Options

FLAG = "--ortgrad-record"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ortgrad").addoption(
        FLAG, action="store_true", help="write the baselines of ortgrad_regression anew"
    )


@pytest.fixture
def ortgrad_regression(request: pytest.FixtureRequest) -> ModelRegression:
    """Holds an ONNX model against a baseline: `ortgrad_regression.check("model.onnx")`."""
    return ModelRegression(request)


@dataclass
class ModelRegression:
    """The baselines of test_x.py lie in the folder test_x beside it, named after their tests."""

    _request: pytest.FixtureRequest
    _used: set[Path] = field(default_factory=set)

    def check(
        self,
        model: ModelLike,
        inputs: Inputs = None,
        *,
        name: str | None = None,
        tolerance: float | Mapping[str, float] | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Fail unless the model agrees with its baseline. With the flag, record that first.

        `name` replaces the test's in the file's name. The rest is for `ortgrad.testing.compare`.
        """
        __tracebackhide__ = True
        from ortgrad import testing

        path = self._path(name)
        command = f"pytest {FLAG} {shlex.quote(self._request.node.nodeid)}"
        if self._request.config.getoption(FLAG):
            testing.record(model, path, inputs, **options)
        elif not path.exists():
            pytest.fail(f"There is no baseline at {path}. Make and commit it: {command}", False)
        report = testing.compare(
            model, path, inputs, tolerance=tolerance, raise_on_failure=False, **options
        )
        if not report:
            pytest.fail(f"{report}\nIf the change is meant, record it: {command}", False)
        if report.unmatched:
            warnings.warn(str(report), stacklevel=2)

    def _path(self, name: str | None) -> Path:
        __tracebackhide__ = True
        test = self._request.node.nodeid.partition("::")[2]
        stem = re.sub(r"[^\w.-]", "_", name or test).rstrip("_")
        path = self._request.path.with_suffix("") / f"{stem}.safetensors"
        if path in self._used:
            pytest.fail("This test checks several models. Give each check its own name.", False)
        self._used.add(path)
        return path
