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

_INSTRUCTION_BYTES = 16


class Instruction(NamedTuple):
    address: int
    text: str  # without its predicate, such as "LDG.E.128 R4, desc[UR8][R2.64]"


@cache
def instructions_per_element(source: str, gpu: Gpu) -> float:
    """What a thread issues for each element in the main loops of a generated nest's wide kernel.

    That leaves out what a thread does only once: finding its place, and adding up its sums.
    """
    depth, width = re.findall(r"DEPTH = (\d+).*KERNEL\(loops,.*?<(\d+)", source, re.DOTALL)[0]
    return len(main_loops(source, gpu)) / (int(depth) * int(width))


def main_loops(source: str, gpu: Gpu) -> list[Instruction]:
    """The wide kernel's innermost loops of those that reach global memory: one for each pass."""
    loops = [
        set(loop)
        for loop in _loops(disassembled(source, gpu)["loops"])
        if any(x.text.startswith(("LDG", "STG")) for x in loop)
    ]
    return sorted({x for loop in loops if not any(other < loop for other in loops) for x in loop})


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
    """What lies between each branch that goes back and its target.

    The rare paths, such as those of a division, lie after the last exit, and are no loops.
    """
    last = max(x.address for x in code if x.text == "EXIT")
    branches = [(int(x.text.split()[-1], 16), x.address) for x in code if x.text.startswith("BRA")]
    spans = ((start, end) for start, end in branches if start < end <= last + _INSTRUCTION_BYTES)
    return [[x for x in code if start <= x.address <= end] for start, end in spans]
