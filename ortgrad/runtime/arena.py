"""One pool of working memory on the CPU for all of our sessions.

An arena keeps what it has taken. With one each, the forward and backward sessions, those for other
batch shapes and the one for evaluation would add their peaks up; with one for all, the largest
counts. Without an arena, every step pays for page faults, and malloc's fragments raise the peak.
"""

import contextlib
import functools
from typing import Any

import onnx
import onnxruntime as ort

from ortgrad.runtime import cudart
from ortgrad.runtime.device import CPU_PROVIDER
from ortgrad.runtime.failures import FAILURES

_NOTHING = (
    '<ir_version: 10, opset_import: ["": 21]> g () => (int64 y) {y = Constant<value_int=0>()}'
)


def share(options: Any) -> None:
    _register()
    options.add_session_config_entry("session.use_env_allocators", "1")
    # A memory pattern is one more block, as large as the first run's peak: it doubles the arena.
    options.enable_mem_pattern = False


def release_memory() -> None:
    """Give the unused working memory back to the system. Sessions take it again as they run."""
    cudart.empty_cache()
    options, shrink = ort.SessionOptions(), ort.RunOptions()
    options.intra_op_num_threads = 1
    share(options)
    # The runtime shrinks an arena only at the end of a run.
    shrink.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    model = onnx.parser.parse_model(_NOTHING).SerializeToString()
    ort.InferenceSession(model, options, [CPU_PROVIDER]).run(None, {}, shrink)


@functools.cache
def _register() -> None:
    """Other sessions in the process use it only if they ask to."""
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)
    with contextlib.suppress(*FAILURES):  # the application has registered its own
        # By default a block may be twice its tensor, and in time all its pages get touched.
        ort.create_and_register_allocator(
            memory, ort.OrtArenaCfg({"max_dead_bytes_per_chunk": 1 << 12})
        )
