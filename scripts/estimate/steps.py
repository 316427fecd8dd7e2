"""A benchmark row's whole step, as a `Trainer` compiles it for CUDA. No GPU is needed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, Self
from unittest import mock

from gradient_builders.core import Node, Spec, Tensor, dims, placeholder, targets
from gradient_builders.core.dims import Dim, Symbol
from gradient_builders.core.rewrite import with_inputs
from ortgrad.compiler import kernels
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.compiler.schedule import schedule
from ortgrad.graph.graph import Graph
from ortgrad.runtime.diagnosis import VERSION
from ortgrad.trainer import backend
from scripts.benchmark.engines import ENGINES
from scripts.benchmark.workloads import Workload

Shapes = Mapping[str, tuple[int, ...]]

ROWS = ("resnet50", "bert-base", "llama-1b-lora")
H100 = targets.Gpu(architecture=90, cuda_version=13, tf32=True)


@dataclass(frozen=True)
class CompiledStep:
    """The graph keeps its open sizes, as in a session. `shape` gives them for the row's batch."""

    graph: Graph
    nodes: list[Node]  # in the order in which they run
    batch: list[Tensor]  # the inputs that are uploaded
    gpu: targets.Gpu
    specs: Mapping[Tensor, Spec]

    @classmethod
    def of(cls, source: Graph, compiled: Graph, batch: Shapes, gpu: targets.Gpu) -> Self:
        sizes = _Sizes(batch)
        sizes.specs(source)  # a fused node's sizes come from the nodes that it replaced
        fed = [x for name, x in compiled.inputs.items() if name in batch]
        return cls(compiled, schedule(compiled.outputs.values()), fed, gpu, sizes.specs(compiled))

    def shape(self, x: Tensor) -> tuple[int, ...]:
        if (shape := dims.static(self.specs.get(x, x.spec).shape)) is None:
            raise LookupError(f"The shape that {x.node} gives does not follow from the batch's.")
        return shape

    def elements(self, x: Tensor) -> int:
        return math.prod(self.shape(x))


def compiled_step(
    workload: Workload, gpu: targets.Gpu = H100, model: Path | None = None
) -> CompiledStep:
    """In bf16 with native kernels. Given the row's exported `model`, it needs no PyTorch."""
    source, compiled = _intercepted(workload, gpu, model or workload.architecture.skeleton())
    batch = {name: array.shape for name, array in workload.batches()[0].items()}
    return CompiledStep.of(source, compiled, batch, gpu)


def shallow(workload: Workload) -> Workload:
    """A transformer with two layers and a smaller vocabulary to predict, which exports quickly."""
    architecture, config = workload.architecture, dict(workload.architecture.config)
    if "kind" not in config:
        return workload
    config["num_hidden_layers"] = 2
    if config.get("vocab_size") == workload.classes:
        config["vocab_size"] = classes = workload.classes // 8
        ids, *others = architecture.signature
        architecture = replace(architecture, signature=(replace(ids, tokens=classes), *others))
        workload = replace(workload, classes=classes)
    return replace(workload, architecture=replace(architecture, config=config))


def options_for(gpu: targets.Gpu) -> CompileOptions:
    target = replace(targets.CUDA, runtime=VERSION, has_kernels=True, gpu=gpu)
    return CompileOptions(target, keep_inputs=())


class _Compiled(Exception):
    """Stops a trainer before it opens a session."""


def _intercepted(workload: Workload, gpu: targets.Gpu, model: Path) -> tuple[Graph, Graph]:
    """The step before and after compiling. The trainer's buffers are on the CPU meanwhile."""

    def stop(graph: Graph, options: CompileOptions) -> NoReturn:
        raise _Compiled(graph, compile(graph, options).graph)

    engine = ENGINES["ortgrad-bf16"](workload, "cpu")
    with (
        mock.patch.multiple(backend, compile=stop, compile_options=lambda _: options_for(gpu)),
        mock.patch.object(kernels, "has_cudnn", return_value=True),
    ):
        try:
            engine.start(model)
        except _Compiled as stopped:
            return stopped.args
    raise AssertionError("The trainer compiled no graph.")


class _Sizes:
    """What each symbolic size comes to for one batch."""

    def __init__(self, batch: Shapes) -> None:
        self._batch = batch
        self._atoms: dict[str, int] = {}

    def specs(self, graph: Graph) -> dict[Tensor, Spec]:
        """Infers the graph's shapes again from fixed inputs, and learns its sizes from them."""
        fixed = {}
        for name, x in graph.inputs.items():
            if name in self._batch:
                fixed[x] = placeholder(Spec(x.dtype, self._batch[name]), name)
                self._equate(x, fixed[x])
        for node in graph.nodes:
            inputs = [fixed.get(x, x) for x in node.inputs]
            outputs = with_inputs(node, inputs) if node.schema or node.definition else node.outputs
            for y, inferred in zip(node.outputs, outputs, strict=True):
                self._equate(y, inferred)
                fixed[y] = inferred
                if y.has_rank and dims.static(inferred.spec.shape) is None:
                    shape = dims.static([*map(self._known, y.shape)])
                    fixed[y] = placeholder(Spec(y.dtype, shape or y.shape), "")
        return {x: known.spec for x, known in fixed.items()}

    def _equate(self, x: Tensor, fixed: Tensor) -> None:
        for size, value in zip(x.spec.shape or (), fixed.spec.shape or (), strict=False):
            if isinstance(size, Symbol) and isinstance(value, int):
                unknown = [atom for atom in size.atoms if atom not in self._atoms]
                if len(unknown) == 1:
                    others = math.prod(self._atoms.get(atom, 1) for atom in size.atoms)
                    self._atoms[unknown[0]] = value // (others * size.factor)

    def _known(self, size: Dim) -> int | None:
        if isinstance(size, int):
            return size
        if all(atom in self._atoms for atom in size.atoms):
            return size.factor * math.prod(self._atoms[atom] for atom in size.atoms)
        covered = [self._known(part) for part in size.covers]
        return max(covered) if covered and None not in covered else None
