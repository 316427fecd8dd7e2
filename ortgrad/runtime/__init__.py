"""Devices, buffers and sessions: the only code that imports `onnxruntime`.

    device = choose_device("auto", providers=None, tf32=True)    # or "cpu", "cuda", "cuda:1"
    session = Session(model, device, threads=2)                  # see `Session` for the options

Run once. Inputs are arrays, buffers or anything that speaks DLPack, of the graph's exact types:

    session.run({"x": x})                        # {name: array}
    session.run_on_device({"x": x})              # {name: Buffer}, new memory on every call

Run in a loop. Buffers are bound once, and each run reads their present contents:

    weight = Buffer.from_numpy(w, device)        # a copy; `as_buffer` shares where it can
    flat, (grad, loss) = Buffer.joined([w.shape, ()], np.float32, device)    # views of `flat`
    gradients = session.bind({"w": weight}, {"w_grad": grad, "loss": loss, "logits": None})
    update = other.bind({"w": weight, "w_grad": grad}, {"w.next": weight})   # in place
    gradients.bind_inputs({"x": x})              # or x_buffer.copy_from(x), with no new binding
    logits = gradients.run()["logits"]           # outputs bound to None are new on every run
    update.run()
    loss.item()

The runtime does not order an in-place write after other nodes' reads of that buffer. Bind an
output to an input's buffer only when every reader of the input is an ancestor of the writing node,
or is that node and works element by element. Reshape, Identity and their like make no copy, so
their readers count too. Leaving an output out does not skip its work.

Runs and copies have finished when they return, except `Binding.queue` and those of a `Stream`.

Sessions share their working memory on the CPU, and keep it until `release_memory()`. On CUDA
each has its own, and those that are given one `FrozenWeights` share their weights.
`diagnose()` describes the installed runtime. Every failure is an `OrtgradError`.
"""

from ortgrad.runtime.adapters import write_adapter
from ortgrad.runtime.arena import release_memory
from ortgrad.runtime.binding import Binding
from ortgrad.runtime.blocks import channel_block
from ortgrad.runtime.buffer import Buffer, as_buffer
from ortgrad.runtime.device import CPU, Device, Providers, choose_device
from ortgrad.runtime.diagnosis import Diagnosis, Problem
from ortgrad.runtime.frozen import FrozenWeights
from ortgrad.runtime.options import SessionOptions, session_options
from ortgrad.runtime.probe import diagnose, kernel_problem
from ortgrad.runtime.profile import Profile
from ortgrad.runtime.session import Session
from ortgrad.runtime.stream import Event, Stream

__all__ = [
    "CPU",
    "Binding",
    "Buffer",
    "Device",
    "Diagnosis",
    "Event",
    "FrozenWeights",
    "Problem",
    "Profile",
    "Providers",
    "Session",
    "SessionOptions",
    "Stream",
    "as_buffer",
    "channel_block",
    "choose_device",
    "diagnose",
    "kernel_problem",
    "release_memory",
    "session_options",
    "write_adapter",
]
