"""What the compiler is told."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from gradient_builders.core import DataType, DeviceTarget, targets


@dataclass(frozen=True)
class Checkpointing:
    """Activation checkpointing: the backward pass computes activations again."""

    forward: Collection[str]  # the outputs that the forward pass makes
    # Names in the model, or a policy. "free" takes only what costs next to no time.
    nodes: frozenset[str] | Literal["auto", "free"]


@dataclass(frozen=True)
class CompileOptions:
    """By default the result can be written to a file: it is right in any session, anywhere.

    Attributes:
        threads: How many a kernel divides its work for. No result depends on it.
        half: The type that matmuls run in, for mixed precision.
        int8_loss: For matmuls with a frozen matrix in int8, the output that ends the forward pass.
        prepacks: Whether even large frozen matrices are left to the runtime, which packs a copy of
            each once. That pays where matmuls have few rows, as in generation.
        keep_named: Whether the model's own tensors stay, to be differentiated by name later.
        keep_inputs: The inputs that stay even if nothing reads them. None keeps all.
    """

    target: DeviceTarget = targets.CPU
    threads: int = 1
    half: DataType | None = None
    checkpointing: Checkpointing | None = None
    keep_named: bool = False
    keep_inputs: Collection[str] | None = None
    int8_loss: str | None = None
    prepacks: bool = False

    @property
    def gpu(self) -> targets.Gpu | None:
        return self.target.gpu
