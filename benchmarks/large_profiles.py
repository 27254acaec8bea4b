"""Large profiles for the reading benchmark, made by repeating a sample's steps.

python -m benchmarks.large_profiles runtime|tpu MEGABYTES FILE
"""

import gzip
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mxtune.profiles.xplane.schema import XEvent, XSpace

TRACES = Path(__file__).parent.parent / "traces"
SHAPES = {"runtime": "emulated-healthy", "tpu": "simulated-premap-starved"}
WIDTH = 8  # bytes of each number that differs between copies
FIRST_OFFSET = 1 << 7 * (WIDTH - 1)  # the least that needs them all
DEVICES, OPS, HOST_EVENTS = 4, 4000, 2000  # a step's


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def sized(number: int, size: int) -> bytes:
    return varint(number << 3 | 2) + varint(size)


@dataclass
class Repeated:
    """Bytes to repeat, in which the number at each of `places` grows by `stride` with each copy."""

    data: bytes
    places: list[int]
    values: list[int]
    stride: int

    def copies(self, count: int) -> Iterator[bytes]:
        block, values = np.frombuffer(self.data, np.uint8).copy(), np.array(self.values, np.int64)
        places = np.array(self.places, np.int64)[:, None] + np.arange(WIDTH)
        for copy in range(count):
            digits = (values + copy * self.stride)[:, None] >> 7 * np.arange(WIDTH) & 0x7F
            block[places] = digits | np.where(np.arange(WIDTH) < WIDTH - 1, 0x80, 0)
            yield block.tobytes()


def repeated(number: int, records: list[tuple[bytes, int]], stride: int) -> Repeated:
    """Each record holds its number once or more."""
    data, places, values = bytearray(), [], []
    for body, value in records:
        data += sized(number, len(body))
        at = -1
        while (at := body.find(varint(value), at + 1)) >= 0:
            places.append(len(data) + at)
            values.append(value)
        data += body
    return Repeated(bytes(data), places, values, stride)


def add_compute(space) -> None:
    """What fills a real TPU profile, and a simulated one lacks: ops on each device, and events on host threads."""
    first = next(plane for plane in space.planes if plane.name == "/device:TPU:0")
    host = next(plane for plane in space.planes if plane.name == "/host:CPU")
    steps = list(next(line for line in first.lines if line.name == "Steps").events)
    ops = next(line for line in first.lines if line.name == "XLA Ops")
    threads = [host.lines.add(id=100 + index, name=f"py_xla_execute/{index}") for index in range(DEVICES)]
    for plane, line, count in [(first, ops, OPS), *((host, thread, HOST_EVENTS) for thread in threads)]:
        for index in range(count):
            name = (
                f"%fusion.{index} = bf16[8,4096,1024]{{2,1,0:T(8,128)(2,1)}} fusion(bf16[8,4096,1024] %p), kind=kLoop"
            )
            entry = plane.event_metadata[1000 + index]
            entry.id, entry.name = 1000 + index, name if plane is first else f"Execute {index}"
            for step in steps:
                start, length = step.offset_ps + index * step.duration_ps // count, step.duration_ps // count
                event = line.events.add(metadata_id=entry.id, offset_ps=start, duration_ps=length)
                event.stats.add(metadata_id=100, int64_value=start + 1)
                event.stats.add(metadata_id=101, int64_value=length)
        for stat_id, name in ((100, "device_offset_ps"), (101, "device_duration_ps")):
            plane.stat_metadata[stat_id].id, plane.stat_metadata[stat_id].name = stat_id, name
        line.events.sort(key=lambda event: event.offset_ps)
    for device in range(1, DEVICES):
        space.planes.add().CopyFrom(first)
        space.planes[-1].name = f"/device:TPU:{device}"


def line_parts(line, step_stat: int | None, period: int) -> tuple[bytes, Repeated]:
    records = []
    for original in line.events:
        event = XEvent()
        event.CopyFrom(original)
        event.offset_ps += FIRST_OFFSET
        for stat in event.stats:
            if stat.metadata_id == step_stat:
                stat.int64_value = event.offset_ps  # any number that grows will do
        records.append((event.SerializeToString(), event.offset_ps))
    line.ClearField("events")
    return line.SerializeToString(), repeated(4, records, period)


def key_names(plane) -> Repeated:
    """The runtime names each call's buffers anew, so a plane's table of texts grows with its steps."""
    names = [entry.name.encode() for entry in plane.stat_metadata.values() if "$l" in entry.name]
    records = []
    for number, name in enumerate(names, FIRST_OFFSET):
        value = b"\x08" + varint(number) + sized(2, len(name)) + name
        records.append((b"\x08" + varint(number) + sized(2, len(value)) + value, number))
    return repeated(5, records, len(names))


def write(shape: str, megabytes: int, path: Path) -> None:
    space = XSpace.FromString(gzip.decompress((TRACES / SHAPES[shape] / "host-0.xplane.pb.gz").read_bytes()))
    if shape == "tpu":
        add_compute(space)
    period = max(each.offset_ps + each.duration_ps for p in space.planes for line in p.lines for each in line.events)
    planes = []
    for plane in space.planes:
        step_stat = next((key for key, entry in plane.stat_metadata.items() if entry.name == "step_num"), None)
        lines = [line_parts(line, step_stat, period) for line in plane.lines]
        keys, head = key_names(plane), type(plane)(id=plane.id, name=plane.name).SerializeToString()
        for field in ("id", "name", "lines"):
            plane.ClearField(field)
        planes.append((head, lines, plane.SerializeToString(), keys))
    once = sum(len(keys.data) + sum(len(events.data) for _, events in lines) for _, lines, _, keys in planes)
    count = round(megabytes * 1e6 / once)
    with path.open("wb") as file:
        for head, lines, tail, keys in planes:
            sizes = [len(header) + count * len(events.data) for header, events in lines]
            rest = len(head) + len(tail) + count * len(keys.data)
            file.write(sized(1, rest + sum(len(sized(3, size)) + size for size in sizes)) + head)
            for (header, events), size in zip(lines, sizes, strict=True):
                file.write(sized(3, size) + header)
                file.writelines(events.copies(count))
            file.write(tail)
            file.writelines(keys.copies(count))
        file.write(XSpace(hostnames=space.hostnames, warnings=space.warnings).SerializeToString())


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
