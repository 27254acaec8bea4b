"""XProf's own slack and stall for each DCN collective, where the ``xprof`` extra is installed."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mxtune.profiles.cache import ReadCache
from mxtune.profiles.formats import xplane_bytes
from mxtune.profiles.hlo.transfers import op_name
from mxtune.profiles.host_profile import HostProfile
from mxtune.profiles.limits import Unreadable
from mxtune.profiles.read import local_copy
from mxtune.profiles.xplane.excerpt import write_slack_inputs

_TIMEOUT = 300
_CONVERT = """
import pathlib, sys
from xprof.convert import raw_to_tool_data
sys.stdin.read()  # until the input is written
data, _ = raw_to_tool_data.xspace_to_tool_data([sys.argv[1]], "megascale_stats", {"host": "host"})
pathlib.Path(sys.argv[2]).write_bytes(data.encode() if isinstance(data, str) else data)
"""


@dataclass(frozen=True, kw_only=True)
class SlackRow:
    """Means over one collective's calls. Slack is compute that hides it, and stall is the device waiting for it."""

    name: str
    op: str
    count: int
    observed_seconds: float
    slack_seconds: float
    stall_seconds: float


@dataclass(frozen=True, kw_only=True)
class Slack:
    """One host's rows, or `why_not`."""

    host: HostProfile
    rows: tuple[SlackRow, ...] = ()
    why_not: str | None = None


def _rows(table_json: str) -> tuple[SlackRow, ...]:
    (table,) = json.loads(table_json)
    columns = [column["id"] for column in table["cols"]]
    records = [dict(zip(columns, (cell["v"] for cell in row["c"]), strict=True)) for row in table.get("rows") or ()]
    rows = (
        SlackRow(
            name=record["rendezvous_name"],
            op=op_name(record["transfer_type"]),
            count=int(record["occurrences"]),
            observed_seconds=record["observed_duration"] / 1e3,
            slack_seconds=record["slack_time"] / 1e3 if record["slack_time"] <= record["observed_duration"] else 0.0,
            stall_seconds=record["stall_duration"] / 1e3,
        )
        for record in records
    )
    return tuple(sorted(rows, key=lambda row: (-row.stall_seconds * row.count, row.name)))


def _convert(path: str) -> tuple[SlackRow, ...]:
    """In a scratch folder, since XProf writes beside its input, and in a child, since bad input can abort it."""
    with tempfile.TemporaryDirectory() as scratch:
        profile, result = Path(scratch, "host.xplane.pb"), Path(scratch, "result.json")
        command = [sys.executable, "-c", _CONVERT, str(profile), str(result)]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd=scratch) as child:
            try:
                with profile.open("wb") as file:
                    write_slack_inputs(xplane_bytes(path), file)
                child.communicate(timeout=_TIMEOUT)
            finally:
                child.kill()
        return _rows(result.read_text("utf-8"))


def read_slack(profiles: Sequence[HostProfile], cache: ReadCache | None = None) -> Slack | None:
    """Of the host that spends longest in collectives; None unless some profile is a multi-slice TPU's."""
    fit = [profile for profile in profiles if profile.has_slack_inputs]
    if not fit:
        return None
    host = max(fit, key=lambda profile: sum(each.calls_per_step * each.median_seconds for each in profile.collectives))
    if not importlib.util.find_spec("xprof"):
        return Slack(host=host, why_not="XProf is not installed; pip install 'mxtune[xprof]'")
    try:
        with local_copy(host.path, cache or ReadCache()) as path:
            rows = _convert(path)
    except (Unreadable, OSError, EOFError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        return Slack(host=host, why_not="XProf could not analyse this profile")
    return Slack(host=host, rows=rows, why_not=None if rows else "XProf found no DCN collective on the first device")
