"""libtpu's own MegaScale runtime, between CPU processes. Each host is one device."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtune.worker import machine, pattern
from mxtune.worker.emulation.communicator import Communicator
from mxtune.worker.emulation.meeting import Meeting
from mxtune.worker.emulation.pjrt import Plugin, Profiler
from mxtune.worker.spec import Spec, Task
from mxtune.worker.status import CONNECTING, MET, Stages, WorkerError

_DTYPES = {"f32": "f4", "bf16": "u2", "f16": "f2", "s32": "i4", "u32": "u4", "s8": "i1", "u8": "u1"}
_PERIOD = np.arange(pattern.PERIOD)
_CHECKED_AT_ONCE = pattern.PERIOD * 1024


def _repeated(period: NDArray[Any], dtype: str, size: int) -> NDArray[Any]:
    if dtype == "bf16":  # numpy has no such type; it is the upper half of an f32
        period = period.astype(np.float32).view(np.uint32) >> 16
    return np.tile(period.astype(_DTYPES[dtype]), size // period.size + 1)[:size]


class EmulatedProgram:
    def __init__(self, task: Task, communicator: Communicator, slices: int, slice_id: int, worker: int) -> None:
        self._task, self._communicator, self._slices, self._slice = task, communicator, slices, slice_id
        self._salts = range(worker * task.in_flight, (worker + 1) * task.in_flight)
        self._sources: list[NDArray[Any]] = []
        self._targets: list[NDArray[Any]] = []
        self._calls: list[Callable[[], int]] = []

    def load(self) -> None:
        if self._calls:
            return
        task = self._task
        for salt in self._salts:
            source = _repeated(pattern.value(_PERIOD, self._slice, salt, self._slices), task.dtype, task.elements)
            target = np.empty(task.output_elements(self._slices), source.dtype)
            self._sources.append(source)
            self._targets.append(target)
            self._calls.append(self._communicator.bind(task.op, task.dtype, source, target))

    def unload(self) -> None:
        self._sources, self._targets, self._calls = [], [], []

    def run(self, groups: int, width: int) -> None:
        for _ in range(groups):
            for event in [start() for start in self._calls[:width]]:
                self._communicator.wait(event)

    def is_correct(self) -> bool:
        for target in self._targets:
            target.view(np.uint8).fill(0xFF)
        self.run(1, self._task.in_flight)
        return all(map(self._holds_expected, self._targets, self._salts))

    def _holds_expected(self, target: NDArray[Any], salt: int) -> bool:
        task = self._task
        for number, part in enumerate(target.reshape(pattern.parts(task, self._slices), -1)):
            period = pattern.expected(task, number, _PERIOD, self._slice, salt, self._slices)
            wanted = _repeated(period, task.dtype, min(part.size, _CHECKED_AT_ONCE))
            for start in range(0, part.size, wanted.size):
                got = part[start : start + wanted.size]
                if not np.array_equal(got, wanted[: got.size]):
                    return False
        return True


class EmulatedBackend:
    devices = 1

    def __init__(self, spec: Spec, rank: int, progress: Stages) -> None:
        if way_out := machine.way_out():
            raise WorkerError("crashed", f"the emulation needs a private network, but this one has {way_out}")
        library = machine.libtpu_path()
        if library is None:
            raise WorkerError("crashed", "libtpu is not installed; install mxtune[emulate]")
        self._spec, self._rank = spec, rank
        self._steps: list[tuple[int, int]] = []
        self.hardware, self.memory = machine.cpu_description(), machine.memory() // len(spec.hosts)
        self._plugin = Plugin(library)
        progress.reach(CONNECTING, "waiting for the other hosts")
        addresses = [socket.gethostbyname(address) for address in spec.addresses]
        self._meeting = Meeting(addresses[0], spec.port, rank, len(addresses))
        self._meeting.highest(0)
        progress.reach(MET, "starting the runtime")
        endpoints = [f"{address}:{spec.port + 1 + peer}" for peer, address in enumerate(addresses)]
        self._communicator = Communicator(self._plugin, endpoints, spec.slices, rank, spec.run_timeout)

    def program(self, task: Task) -> EmulatedProgram:
        slice_id, worker = divmod(self._rank, self._spec.hosts_per_slice)
        return EmulatedProgram(task, self._communicator, self._spec.slices, slice_id, worker)

    def highest(self, number: float) -> float:
        return self._meeting.highest(number)

    @contextmanager
    def profile(self, file: Path | None) -> Iterator[dict[str, Any]]:
        """libtpu's profiler takes no events from Python, so the driver adds the steps to its profile."""
        profiler = Profiler(self._plugin) if file else None
        notes: dict[str, Any] = {"start_ns": time.time_ns(), "steps_ns": self._steps}
        if profiler:
            profiler.start()
        self.highest(0)
        yield notes
        self.highest(0)
        notes["stop_ns"] = time.time_ns()
        if profiler and file:
            file.write_bytes(profiler.stop())

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        began = time.time_ns()
        yield
        self._steps.append((began, time.time_ns()))

    def leave(self) -> None:
        self.highest(0)
