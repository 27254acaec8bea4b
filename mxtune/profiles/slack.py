"""XProf's own slack and stall for each DCN collective, where the ``xprof`` extra is installed."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL

from mxtune.profiles.cache import ReadCache
from mxtune.profiles.formats import xplane_bytes
from mxtune.profiles.hlo.transfers import op_name
from mxtune.profiles.host_profile import HostProfile
from mxtune.profiles.limits import Unreadable
from mxtune.profiles.locate import Source
from mxtune.profiles.read import local_copy
from mxtune.profiles.xplane.excerpt import has_slack_planes, write_slack_inputs
from mxtune.units import MiB

_TIMEOUT = 300
_WORTH_A_HEAD_START = 32 * MiB
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from mxtune.profiles.slack import convert; convert(sys.argv[1])"
_EXCERPT, _RESULT = "host.xplane.pb", "result.json"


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


def convert(path: str) -> None:
    """The child's side of `XProfRun`."""
    from xprof.convert import raw_to_tool_data

    excerpt = Path(_EXCERPT).absolute()
    with excerpt.open("wb") as file:
        write_slack_inputs(xplane_bytes(path), file)
    data, _ = raw_to_tool_data.xspace_to_tool_data([str(excerpt)], "megascale_stats", {"host": "host"})
    Path(_RESULT).write_bytes(data.encode() if isinstance(data, str) else data)


@dataclass(frozen=True)
class XProfRun:
    """XProf at work on one file."""

    path: str
    child: subprocess.Popen[bytes]
    scratch: Path

    def rows(self) -> tuple[SlackRow, ...]:
        self.child.wait(_TIMEOUT)
        return _rows((self.scratch / _RESULT).read_text("utf-8"))


@contextmanager
def _running(path: str) -> Iterator[XProfRun]:
    """In a scratch folder, since XProf writes beside its input, and in a child, since bad input can abort it."""
    command = [sys.executable, "-c", _CHILD, os.path.abspath(path), *map(os.path.abspath, sys.path)]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, cwd=scratch) as child,
    ):
        try:
            yield XProfRun(path, child, Path(scratch))
        finally:
            child.kill()


def head_start(sources: Sequence[Source]) -> AbstractContextManager[XProfRun | None]:
    """With one large XSpace there is no host to choose, so XProf can work while that is read."""
    path = sources[0].files[0]
    alone = len(sources) == 1 and path.endswith(".pb") and os.path.isfile(path)
    if alone and os.path.getsize(path) >= _WORTH_A_HEAD_START and importlib.util.find_spec("xprof"):
        with suppress(Unreadable, OSError, EOFError):  # the reader will say what is wrong with it
            if has_slack_planes(xplane_bytes(path)):
                return _running(path)
    return nullcontext()


def _rows_of(path: str, cache: ReadCache, begun: XProfRun | None) -> tuple[SlackRow, ...]:
    if begun and begun.path == path:
        return begun.rows()
    with local_copy(path, cache) as local, _running(local) as run:
        return run.rows()


def read_slack(
    profiles: Sequence[HostProfile], cache: ReadCache | None = None, begun: XProfRun | None = None
) -> Slack | None:
    """Of the host that spends longest in collectives; None unless some profile is a multi-slice TPU's."""
    fit = [profile for profile in profiles if profile.has_slack_inputs]
    if not fit:
        return None
    host = max(fit, key=lambda profile: sum(each.calls_per_step * each.median_seconds for each in profile.collectives))
    if not importlib.util.find_spec("xprof"):
        return Slack(host=host, why_not="XProf is not installed; pip install 'mxtune[xprof]'")
    try:
        rows = _rows_of(host.path, cache or ReadCache(), begun)
    except (Unreadable, OSError, EOFError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        return Slack(host=host, why_not="XProf could not analyse this profile")
    return Slack(host=host, rows=rows, why_not=None if rows else "XProf found no DCN collective on the first device")
