"""The tables that ``diagnose trace`` prints above its findings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mxtune.findings import Diagnosis
from mxtune.report.terminal import table
from mxtune.report.wording import MEASURED_ON
from mxtune.units import format_duration, format_rate, format_size

_MOST_ROWS = 16

_Row = Mapping[str, Any]
_Columns = Mapping[str, tuple[str, Callable[[Any], str]]]  # by title: the row's key, and how to write its value

_HOSTS: _Columns = {
    "host": ("name", str),
    "steps": ("steps", str),
    "step time": ("step_seconds", format_duration),
    "start-up maps": ("map_dma_startup", str),
    "steady maps": ("map_dma_steady", str),
    "tiny maps": ("map_dma_tiny", str),
    "transport copies": ("memory_copies", str),
}
_COLLECTIVES: _Columns = {
    "collective": ("op", str),
    "bytes": ("bytes", format_size),
    "count": ("count", str),
    "per step": ("calls_per_step", "{:.4g}".format),
    "in flight": ("in_flight", str),
    "pieces": ("pieces", str),
    "median": ("median_seconds", format_duration),
    "bus bandwidth": ("bus_bytes_per_second", format_rate),
}
_SLACK: _Columns = {
    "by XProf": ("name", str),
    "op": ("op", str),
    "count": ("count", str),
    "observed": ("observed_seconds", format_duration),
    "slack": ("slack_seconds", format_duration),
    "stall": ("stall_seconds", format_duration),
}


def _table(columns: _Columns, rows: Sequence[_Row]) -> list[str]:
    cells = [["-" if row[key] is None else write(row[key]) for key, write in columns.values()] for row in rows]
    more = [f"and {len(rows) - _MOST_ROWS} more; --json lists them all"] if len(rows) > _MOST_ROWS else []
    return [*table(list(columns), cells[:_MOST_ROWS]), *more] if rows else []


def trace_summary(diagnosis: Diagnosis) -> list[str]:
    details = diagnosis.details
    hosts = details["hosts"]
    if len(hosts) > _MOST_ROWS:
        hosts = sorted(hosts, key=lambda host: -host["map_dma_steady"] - host["memory_copies"])
    blocks = [
        [MEASURED_ON[details["measured_on"]]] if details["measured_on"] else [],
        _table(_HOSTS, hosts),
        _table(_COLLECTIVES, details["collectives"]),
    ]
    if slack := details["xprof"]:
        blocks.append(_table(_SLACK, slack["collectives"]) or [f"No slack and stall: {slack['why_not']}."])
    return [line for block in blocks if block for line in ("", *block)][1:]
