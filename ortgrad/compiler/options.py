"""What the compiler is told."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from gradient_builders.core import DataType, DeviceKind


@dataclass(frozen=True)
class Checkpointing:
    """Activation checkpointing: the backward pass computes activations again."""

    forward: Collection[str]  # the outputs that the forward pass makes
    # Names in the model, or a policy. "free" takes only what costs next to no time.
    nodes: frozenset[str] | Literal["auto", "free"]


@dataclass(frozen=True)
class Gpu:
    """What native kernels on CUDA are compiled for."""

    architecture: int  # the compute capability: 80 is 8.0
    cuda_version: int  # the major one
    tf32: bool


@dataclass(frozen=True)
class CompileOptions:
    """By default the result can be written to a file: it is right in any session, anywhere.

    Attributes:
        target: Where the graph will run.
        own_session: Whether ortgrad runs it, with the session options that `Compiled` asks for.
        channel_block: The width of the runtime's NCHWc kernels. 0 forbids them.
        kernels: Whether native kernels may be used. They need `own_session`.
        gpu: Given if the kernels are CUDA's, and only then.
        threads: How many a kernel divides its work for. No result depends on it.
        half: The type that matmuls run in, for mixed precision.
        keep_named: Whether the model's own tensors stay, to be differentiated by name later.
        keep_inputs: The inputs that stay even if nothing reads them. None keeps all.
    """

    target: DeviceKind = "cpu"
    own_session: bool = False
    channel_block: int = 0
    kernels: bool = False
    gpu: Gpu | None = None
    threads: int = 1
    half: DataType | None = None
    checkpointing: Checkpointing | None = None
    keep_named: bool = False
    keep_inputs: Collection[str] | None = None
