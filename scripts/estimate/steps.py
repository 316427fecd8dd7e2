"""A benchmark row's whole step, as a `Trainer` compiles it for CUDA. No GPU is needed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, Self
from unittest import mock

from gradient_builders.core import Node, Tensor, targets
from ortgrad.compiler import kernels
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.compiler.schedule import schedule
from ortgrad.compiler.sizes import RunSizes, sizing_nodes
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
    sizes: RunSizes

    @classmethod
    def of(cls, source: Graph, compiled: Graph, batch: Shapes, gpu: targets.Gpu) -> Self:
        fed = {x: batch[name] for name, x in compiled.inputs.items() if name in batch}
        # A fused node's sizes come from the nodes that it replaced.
        sizes = RunSizes(fed, sizing_nodes(dict.fromkeys([*source.nodes, *compiled.nodes])))
        return cls(compiled, schedule(compiled.outputs.values()), [*fed], gpu, sizes)

    def shape(self, x: Tensor) -> tuple[int, ...]:
        if (shape := self.sizes.of(x)) is None:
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
