"""Running a session again and again on the same buffers."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from gradient_builders.errors import quoted
from ortgrad.runtime import cudart
from ortgrad.runtime.buffer import Buffer, as_buffer
from ortgrad.runtime.device import Device
from ortgrad.runtime.diagnosis import VERSION
from ortgrad.runtime.failures import FAILURES, failure, reason

RECORDINGS_SURVIVE_OTHER_RUNS = VERSION >= (1, 32)
"""In older wheels, another run of the session reuses or frees memory that a CUDA graph reads:
the pinned table of Concat's and Split's pointers, and the ones that broadcast Gemm's bias."""

UPLOADING_TEMPORARIES = () if RECORDINGS_SURVIVE_OTHER_RUNS else ("GatherND", "ScatterND")
"""There these kernels upload strides from memory that they then free. A capture lets that pass."""

_MOST_THREADS = 4  # that a binding records on, since the runtime keeps each recording for good


class Bindable(Protocol):
    """What a binding needs of its `Session`."""

    native: Any
    device: Device
    on_cuda: bool
    waits_once: bool
    outputs: dict[str, Any]
    check_sizes: Callable[[Mapping[str, Any]], None] | None

    @property
    def required_inputs(self) -> Collection[str]: ...
    def check_input(self, name: str, tensor: Buffer) -> None: ...
    def check_complete(self, inputs: Collection[str]) -> None: ...
    def reads_in_place(self, name: str, device: Device) -> bool: ...
    def run_options(self, *, replay: bool = False) -> Any: ...


class Binding:
    """A session's inputs and outputs, tied to buffers. `Session.bind` makes one.

    Attributes:
        obstacle: Why it runs without the CUDA graph that it was to record, once that is known.
    """

    def __init__(
        self,
        session: Bindable,
        outputs: Mapping[str, Buffer | None],
        *,
        records: bool,
        hold: Buffer | None = None,
    ) -> None:
        self._session, self._records, self._hold = session, records, hold
        self._native = session.native.io_binding()._iobinding
        self._execute = session.native._sess.run_with_iobinding
        self._device = session.device.native
        self._options = self._run_options()
        self._inputs: dict[str, Buffer] = {}
        self._outputs = dict(outputs)
        self._copied_inputs: dict[str, Buffer] = {}
        self._replays = False
        self._read_by_host: list[tuple[Buffer, bytes]] = []  # with what was recorded
        self._thread = _this_thread()  # of the latest run
        self._abandoned = 0  # recordings, on other threads
        self.obstacle: str | None = None

        # The runtime hands back an input that is also an output, and ignores the output's buffer.
        self._echoed = [name for name in outputs if name in session.required_inputs]
        computed = [name for name in outputs if name not in self._echoed]
        self._fresh = {name: i for i, name in enumerate(computed) if outputs[name] is None}
        self._computes = bool(computed)
        for name in computed:
            if (buffer := outputs[name]) is None:
                self._native.bind_output(name, self._device)
            else:
                self._native.bind_ortvalue_output(name, buffer.native)

    def bind_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Bind more inputs, or replace some. Their memory is shared, and read at each run."""
        for name, tensor in inputs.items():
            buffer = as_buffer(tensor)
            self._session.check_input(name, buffer)
            if buffer is self._inputs.get(name):
                continue
            if self._session.reads_in_place(name, buffer.device):
                with self._session.device.current():
                    self._native.bind_ortvalue_input(name, buffer.native)
                self._copied_inputs.pop(name, None)
            else:  # the runtime copies it when bound, and that copy would go stale
                self._copied_inputs[name] = buffer
            self._inputs[name] = buffer
            if self._replays:  # a replay keeps the addresses that it recorded
                self._forget_recording()

    def run(self) -> dict[str, Buffer]:
        """Fill the bound outputs, and return new buffers for those that were bound to None."""
        if not self._session.on_cuda:
            return self._run()
        with self._session.device.idle():
            results = self._run()
            if self._session.waits_once:
                cudart.synchronize()
            return results

    def queue(self) -> None:
        """As `run`, in order on the session's `stream`, and without waiting where that can be."""
        if self._copied_inputs or self._echoed:  # those copies are made on other streams
            self.run()
        else:
            with self._session.device.current():
                self._run()

    def _run(self) -> dict[str, Buffer]:
        if self._session.check_sizes:
            self._session.check_sizes(self._inputs)
        try:
            for name, buffer in self._copied_inputs.items():
                self._native.bind_ortvalue_input(name, buffer.native)
            if self._copied_inputs:
                self._native.synchronize_inputs()  # those copies are asynchronous
            results = self._echo() if self._echoed else {}
            if self._records:
                self._keep_recorded()
            if self._computes:
                self._execute(self._native, self._options)
        except FAILURES as error:
            self._renew_outputs()
            self._session.check_complete(self._inputs)
            if self._session.on_cuda:
                cudart.synchronize()  # after a fault, whichever node comes next fails
            raise failure("run the model", error) from error
        if self._fresh:
            values, device = self._native.get_outputs(), self._session.device
            results |= {n: Buffer.from_native(values[i], device) for n, i in self._fresh.items()}
            self._renew_outputs()
        return results

    def _renew_outputs(self) -> None:
        """Left alone, the next run would write into the results of this one."""
        for name in self._fresh:
            self._native.bind_output(name, self._device)

    def _echo(self) -> dict[str, Buffer]:
        self._session.check_complete(self._inputs)
        results = {}
        for name in self._echoed:
            source, target = self._inputs[name], self._outputs[name]
            if target is None:
                target = Buffer.empty(source.shape, source.dtype, self._session.device)
                results[name] = target
            target.copy_from(source)
        return results

    def _keep_recorded(self) -> None:
        if any(b.numpy().tobytes() != recorded for b, recorded in self._read_by_host):
            self._forget_recording()
        # The runtime keeps recordings by thread. On another, a replay would run three times.
        if not hasattr(self._thread, "is_current"):
            self._thread, self._abandoned = _this_thread(), self._abandoned + self._replays
            self._forget_recording()  # and make a new one only if the next run is here too
        elif not self._replays:
            self.obstacle = self._find_obstacle() or self._record()
            self._records = not self.obstacle

    def _find_obstacle(self) -> str | None:
        """What a capture would leave out without failing."""
        if self._abandoned >= _MOST_THREADS:
            return "it keeps moving to another thread"
        if self._fresh:
            return f"{quoted(next(iter(self._fresh)))} gets new memory on every run"
        if self._hold is None and (name := self._output_in_place()):
            return f"{quoted(name)} is written in place, and a recording takes several runs"
        places = self._session.native.get_output_memory_infos()
        crossing = list(self._copied_inputs)
        for name, made in zip(self._session.outputs, places, strict=True):
            buffer = None if name in self._echoed else self._outputs.get(name)
            if buffer is not None and (made.name != "Cuda" or buffer.device.kind != "cuda"):
                crossing.append(name)
        return f"{quoted(crossing[0])} is copied between host and device" if crossing else None

    def _output_in_place(self) -> str | None:
        inputs = self._inputs.values()
        written = ((name, y) for name, y in self._outputs.items() if y is not None)
        return next((name for name, y in written if any(_overlap(x, y) for x in inputs)), None)

    def _record(self) -> str | None:
        """Capture a CUDA graph, or say why not. That runs the model several times."""
        options = self._run_options(replay=True)
        with cudart.captures.exclusive(), self._held():
            try:
                self._execute(self._native, options)
            except FAILURES as error:
                self._execute(
                    self._native, self._options
                )  # fails too, unless the capture is to blame
                return f"the capture failed ({reason(error)})"
        on_host = (b for b in self._inputs.values() if b.device.kind == "cpu")
        self._read_by_host = [(b, b.numpy().tobytes()) for b in on_host]
        self._options, self._replays = options, True
        return None

    @contextmanager
    def _held(self) -> Iterator[None]:
        """Runs within it change nothing that lies in place."""
        if self._hold is None:
            yield
            return
        cudart.synchronize()
        before = self._hold.numpy()
        self._hold.copy_from(np.array(np.nan))
        try:
            yield
        finally:
            cudart.synchronize()
            self._hold.copy_from(before)

    def _forget_recording(self) -> None:
        self._options, self._replays, self._read_by_host = self._run_options(), False, []

    def _run_options(self, *, replay: bool = False) -> Any:
        options = self._session.run_options(replay=replay)
        if self._session.waits_once:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return options


def _this_thread() -> threading.local:
    """Unlike a thread's identifier, it does not pass to a later thread."""
    mark = threading.local()
    mark.is_current = True
    return mark


def _overlap(a: Buffer, b: Buffer) -> bool:
    return max(a.address, b.address) < min(a.address + a.nbytes, b.address + b.nbytes)
