"""Reading the machine code that NVRTC makes of a generated loop. No GPU is needed.

It runs under `scripts/test-cuda --run`, which provides NVRTC and names the disassembler in
$NVDISASM.
"""

import os
import re
import subprocess
import tempfile
from functools import cache
from typing import NamedTuple

from gradient_builders.core.targets import Gpu
from ortgrad.compiler.kernels import nvidia

_ELEMENTS = 4  # that a thread takes in one turn of the outer loop


class Instruction(NamedTuple):
    address: int
    text: str  # without its predicate, such as "LDG.E.128 R4, desc[UR8][R2.64]"


@cache
def instructions_per_element(source: str, gpu: Gpu) -> float:
    """What a thread issues for each element of a generated loop nest, on its fast path."""
    code = disassembled(source, gpu)["loops"]
    return max(map(len, _loops(code)), default=len(code)) / _ELEMENTS


@cache
def disassembled(source: str, gpu: Gpu) -> dict[str, list[Instruction]]:
    """The instructions of each kernel. A branch names the address of its target."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(nvidia.cubin(source, gpu))
        file.flush()
        command = [os.environ["NVDISASM"], "--print-code", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    labels = dict(re.findall(r"^(\.L\w+):(?=(?:\s*\S+:)*\s*/\*(\w+)\*/)", listing, re.MULTILINE))
    listing = re.sub(r"`\((\.L\w+)\)", lambda label: f"0x{labels.get(label[1], '0')}", listing)
    _, *parts = re.split(r"^\.text\.(\w+):", listing, flags=re.MULTILINE)
    return {
        name: [
            Instruction(int(address, 16), text)
            for address, text in re.findall(r"/\*(\w+)\*/\s+(?:@\S+ )?(.*?) ?;", body)
        ]
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


def _loops(code: list[Instruction]) -> list[list[Instruction]]:
    """What lies between each branch that goes back and its target."""
    branches = ((int(x.text.split()[-1], 16), x.address) for x in code if x.text.startswith("BRA"))
    return [
        [x for x in code if start <= x.address <= end] for start, end in branches if start < end
    ]
