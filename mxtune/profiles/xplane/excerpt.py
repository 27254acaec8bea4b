"""The part of an XSpace from which XProf takes slack and stall. It loads all that it is given, and slowly."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from mxtune.profiles.events import LINE_KINDS, OPS_LINE, Kind, kind_of_op
from mxtune.profiles.xplane.metadata import (
    EVENT_METADATA,
    LINE,
    MAP_VALUE,
    NAME,
    PLANE,
    Metadata,
    outline,
    parts,
    plane_name,
)
from mxtune.profiles.xplane.reader import EVENT, HLO_PLANE, OFFSET, line_name
from mxtune.profiles.xplane.wire import FIRST_FIELD, Buffer, Field, Stretch
from mxtune.units import MiB

_XPROF_PLANE = "/device:TPU:0"  # it looks at no other device


def _head(field_tag: int, size: int) -> bytes:
    """A size may be written in more bytes than it needs."""
    return bytes([field_tag, *(size >> shift & 0x7F | 0x80 for shift in range(0, 28, 7)), size >> 28])


def _sized(field_tag: int, *pieces: bytes) -> bytes:
    return _head(field_tag, sum(map(len, pieces))) + b"".join(pieces)


def _kept(buffer: Buffer, message: Field, bulk: int, second: int, ids: np.ndarray | None) -> Iterator[bytes]:
    """A plane or a line with only the records that have these ids, and without a plane's lines."""
    at = message.start
    for part in buffer.walk(message.start, message.end, (bulk,), second):
        if isinstance(part, Stretch):
            chosen = np.ones(len(part.ids), bool) if ids is None else np.isin(part.ids, ids)
            heads = np.append(at, part.ends[:-1])  # each record starts where the last one ends
            for head, end in zip(heads[chosen].tolist(), part.ends[chosen].tolist(), strict=True):
                yield buffer.raw[head:end]
        elif part.tag != LINE:
            yield buffer.raw[at : part.end]
        at = int(part.ends[-1]) if isinstance(part, Stretch) else part.end


def _device_plane(buffer: Buffer, plane: Field) -> bytes:
    """The modules, and of the ops only the sends and receives."""
    found = outline(buffer, plane)
    metadata = Metadata(buffer, found.event_runs)
    names = metadata.names(np.arange(len(metadata.ids)))
    transfers = metadata.ids[np.array([kind_of_op(name) == Kind.OP for name in names], bool)]
    unused = metadata.ids[np.array([" = " in name for name in names], bool)]
    lines = []
    for line in found.lines:
        name = line_name(buffer, line)
        if name == OPS_LINE or LINE_KINDS.get(name) == Kind.MODULE:
            lines.append(_sized(LINE, *_kept(buffer, line, EVENT, OFFSET, transfers if name == OPS_LINE else None)))
    needed = np.concatenate([transfers, np.setdiff1d(metadata.ids, unused)])
    return _sized(PLANE, *_kept(buffer, plane, EVENT_METADATA, MAP_VALUE, needed), *lines)


def has_slack_planes(buffer: Buffer) -> bool:
    return {_XPROF_PLANE, HLO_PLANE} <= {plane_name(buffer, plane) for plane in parts(buffer, PLANE)}


def write_slack_inputs(buffer: Buffer, file: IO[bytes]) -> None:
    """The first device's transfers, the programs, and the one host event name that XProf looks for."""
    marker = _sized(EVENT_METADATA, bytes([FIRST_FIELD, 1]), _sized(MAP_VALUE, _sized(NAME, b"MegaScale: present")))
    file.write(_sized(PLANE, _sized(NAME, b"/host:CPU"), marker))
    for plane in parts(buffer, PLANE):
        name = plane_name(buffer, plane)
        if name == _XPROF_PLANE:
            file.write(_device_plane(buffer, plane))
        elif name == HLO_PLANE:
            file.write(_head(PLANE, plane.end - plane.start))
            for at in range(plane.start, plane.end, MiB):
                file.write(buffer.raw[at : min(at + MiB, plane.end)])
                buffer.touch(MiB)
