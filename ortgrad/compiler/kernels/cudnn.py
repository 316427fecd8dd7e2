"""Planning for cuDNN's graph API, with NVIDIA's frontend. cuda/cudnn.h keeps and runs the plans.

A kernel calls back here once for each new `Problem`. Running a plan through the frontend would
need Python's global lock in every layer, while another thread holds it to prepare a batch.
"""

import ctypes
import itertools
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from gradient_builders.core.targets import Gpu
from ortgrad.compiler.kernels import cudnn_graphs, nvidia, ubjson
from ortgrad.compiler.kernels.cudnn_frontend import frontend
from ortgrad.compiler.kernels.declarations import Arguments, decoded, encoded, enumerators
from ortgrad.compiler.kernels.library import Kernel, address_of

_GRAPHS = {"cudnn_attention.c": cudnn_graphs.attention, "convolution.c": cudnn_graphs.convolution}
_MOST_WORKSPACE = 1 << 30  # where an engine needs no more
_IN_WORKSPACE = 2  # the frontend's mark for a tensor that needs a place, and no contents

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p)


def cudnn_kernel(host: str, function: str, gpu: Gpu) -> Kernel:
    """A function of the file `host`, which includes cudnn.h."""
    kernel = nvidia.cuda_kernel(host, function, nvidia.cuda_source("around_cudnn.cu"), gpu)
    assert isinstance(kernel.helpers, nvidia.DeviceCode)
    return Kernel(kernel.source, function, Functions(host, kernel.helpers))


@dataclass(frozen=True)
class Functions:
    """The struct of that name in cudnn.h."""

    host: str
    device_code: nvidia.DeviceCode
    uses_cuda: ClassVar[bool] = True

    def addresses(self) -> list[int]:
        callback = ctypes.cast(_planner(self.host, self.device_code.gpu), ctypes.c_void_p)
        names = re.findall(r"\(\*(cu\w+)\)", nvidia.cuda_source("cudnn.h"))
        return [*self.device_code.addresses(), callback.value or 0, *map(_address, names)]


def _address(name: str) -> int:
    library = "libcudnn.so.9" if name.startswith("cudnn") else "libcuda.so.1"
    return address_of(nvidia.load_library(library), name)


@cache  # kernels hold its address
def _planner(host: str, gpu: Gpu) -> Any:
    source, texts = nvidia.cuda_source(host), {}

    def make_recipe(handle: int, words: Any, destination: int) -> None:
        recipe: dict[str, Any] = dict.fromkeys(decoded(source, itertools.repeat(0), "Recipe"))
        try:
            problem = decoded(source, map(words.__getitem__, itertools.count()), "Problem")
            recipe |= _recipe(plan(host, problem, gpu.architecture, handle=handle), source)
        except Exception as error:  # it cannot pass through the runtime
            recipe["error"] = f'cuDNN has no plan: {str(error)[:400]}. Use kernels="portable"'
        for name in ("error", "json"):
            texts[name] = recipe[name] and ctypes.create_string_buffer(recipe[name].encode())
            recipe[name] = texts[name] and ctypes.addressof(texts[name])
        numbers = encoded(source, recipe, "Recipe")
        ctypes.memmove(destination, struct.pack(f"{len(numbers)}q", *numbers), 8 * len(numbers))

    return _Callback(make_recipe)


def plan(host: str, problem: Arguments, architecture: int, **card: Any) -> dict[str, Any]:
    """The frontend's record of the best plan. `card` is a `handle`, or a `device_property`."""
    cudnn = frontend()

    # Each operand's number is its place in the kernel's enum, counted from 1.
    uids = {name: i for i, name in enumerate(enumerators(nvidia.cuda_source(host), "Operands"), 1)}

    def built(is_choosy: bool) -> dict[str, Any]:
        single = cudnn.data_type.FLOAT
        io = cudnn_graphs.data_type(problem["type"])
        graph = cudnn.pygraph("", io, single, single, sm_version=architecture, **card)
        refused, avoided = _GRAPHS[host](graph, problem, uids)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([*refused, *avoided] if is_choosy else refused)
        if is_choosy:
            graph.deselect_workspace_greater_than(_MOST_WORKSPACE)
        graph.check_support()
        graph.build_plans()
        record: dict[str, Any] = ubjson.loads(bytes(graph.serialize()))
        return record | {"workspace_size": graph.get_workspace_size()}

    try:
        return built(is_choosy=True)
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
        return built(is_choosy=False)


def _recipe(record: Mapping[str, Any], source: str) -> Arguments:
    values, placed = (
        {int(uid): x for uid, x in record[name].items()}
        for name in ("pass_by_values", "workspace_modifications")
    )
    if record["variant_pack_replacements"] or any(x[0] != _IN_WORKSPACE for x in placed.values()):
        raise NotImplementedError("its frontend asks for work before the graph")

    def binding(uid: int) -> Arguments:
        if uid in values:
            number = values[uid]["value"]  # an integer, or a float's bits in hexadecimal
            kind, value = "BY_VALUE", int(number, 16) if isinstance(number, str) else number
        else:
            kind, value = ("WORKSPACE", placed[uid][1]) if uid in placed else ("OPERAND", uid - 1)
            assert uid in placed or uid <= len(enumerators(source, "Operands"))
        return {"value": value, "source": kind, "uid": uid, "unused": None}

    return {
        "json": record["cudnn_backend_data"],
        "workspace_bytes": record["workspace_size"],
        "engine_offset": record["fe_workspace_size"],
        "count": len(record["variant_pack_uids"]),
        "bindings": [binding(uid) for uid in record["variant_pack_uids"]],
    }
