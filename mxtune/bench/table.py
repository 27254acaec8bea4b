"""From timings to bandwidths, and from a collective's bandwidths to its curve."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

from mxtune.bench.result import BenchRow, Curve
from mxtune.results import Measurement
from mxtune.workload import Case

_RISING = 1.25  # the largest size's bandwidth over that of the one before


def make_rows(cases: Iterable[Case], measurement: Measurement, slices: int) -> list[BenchRow]:
    """Bandwidths follow nccl-tests, summed over a host's devices. Cases that were rounded to one size give one row."""
    rows = {}
    for case in cases:
        assert case.op
        timing = measurement.timings[case.name]
        moved = replace(case, bytes=timing.bytes or case.bytes)
        per_second = measurement.devices_per_host / timing.seconds
        quick, slow = _quartiles(timing.samples)
        rows[case.op, moved.bytes] = BenchRow(
            op=case.op,
            bytes=moved.bytes,
            seconds=timing.seconds,
            quick_seconds=quick,
            slow_seconds=slow,
            algorithm_bandwidth=max(moved.bytes, moved.output_bytes(slices)) * per_second,
            bus_bandwidth=moved.sent_bytes(slices) * per_second,
        )
    return list(rows.values())


def _quartiles(samples: Sequence[float]) -> tuple[float, float]:
    if len(samples) == 1:
        return samples[0], samples[0]
    lower, _, upper = statistics.quantiles(samples, n=4, method="inclusive")
    return lower, upper


def by_op(rows: Iterable[BenchRow]) -> dict[str, list[BenchRow]]:
    """Each collective's rows, the smallest first."""
    grouped: dict[str, list[BenchRow]] = {}
    for row in rows:
        grouped.setdefault(row.op, []).append(row)
    return {op: sorted(each, key=lambda row: row.bytes) for op, each in grouped.items()}


def make_curve(rows: Sequence[BenchRow]) -> Curve:
    """`rows` are one collective's, the smallest first."""
    peak = max(row.bus_bandwidth for row in rows)
    # Under time = floor + bytes / peak, a row at a tenth of the peak is within a ninth of the floor.
    latency_bound = rows[0].bus_bandwidth <= peak / 10
    return Curve(
        op=rows[0].op,
        peak=peak,
        still_rising=len(rows) > 1 and peak > _RISING * max(row.bus_bandwidth for row in rows[:-1]),
        latency_floor=min(row.seconds for row in rows) if latency_bound else None,
        half_peak_bytes=_size_at(rows, peak / 2),
    )


def _size_at(rows: Sequence[BenchRow], bandwidth: float) -> int | None:
    """Where the curve first reaches `bandwidth`, on a straight line over the logarithm of the size."""
    first = next(index for index, row in enumerate(rows) if row.bus_bandwidth >= bandwidth)
    if first == 0:
        return None
    below, above = rows[first - 1], rows[first]
    share = (bandwidth - below.bus_bandwidth) / (above.bus_bandwidth - below.bus_bandwidth)
    return round(below.bytes * math.pow(above.bytes / below.bytes, share))
