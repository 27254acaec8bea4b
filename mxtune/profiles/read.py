"""Reads many hosts' profiles, each once and several at a time."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mxtune.errors import InputError
from mxtune.profiles.cache import ReadCache
from mxtune.profiles.formats import read_trace
from mxtune.profiles.host_profile import HostProfile
from mxtune.profiles.limits import Unreadable
from mxtune.profiles.locate import Source, is_remote, locate
from mxtune.profiles.summary import summarise
from mxtune.profiles.text import GZIP_MARK
from mxtune.units import MiB

_MOST_READERS = 8
_FETCHED_AHEAD = 4
_WORTH_A_PROCESS = 128 * MiB  # reading this much XSpace takes longer than starting Python
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from mxtune.profiles.read import serve; serve(sys.argv[1])"


@contextmanager
def local_copy(path: str, cache: ReadCache, stop: threading.Event | None = None) -> Iterator[str]:
    if is_remote(path):
        with cache.fetched(path, stop) as copy:
            yield str(copy)
    else:
        yield path


def _read_here(path: str) -> HostProfile:
    try:
        return summarise(read_trace(path))
    except Unreadable as error:
        return HostProfile(error=str(error))
    except MemoryError:
        return HostProfile(error="there is not enough memory to read it; profile fewer steps")


def serve(path: str) -> None:
    """The child's side of `_read_apart`."""
    pickle.dump(_read_here(path), sys.stdout.buffer)


def _read_apart(path: str) -> HostProfile:
    """A plain child, unlike multiprocessing, neither forks our threads nor runs the caller's script again."""
    done = subprocess.run([sys.executable, "-c", _CHILD, path, *sys.path], capture_output=True, check=False)
    if done.returncode:
        return HostProfile(error=f"its reader ended with status {done.returncode}; read it alone")
    profile: HostProfile = pickle.loads(done.stdout)
    return profile


def _is_slow(path: str) -> bool:
    """JSON takes many times longer to read than an XSpace of its size, and gzip hides many times the size."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        head = file.read(2)
    weight = 100 if head == GZIP_MARK else 1 if head.startswith(b"\n") else 10
    return os.path.getsize(path) * weight >= _WORTH_A_PROCESS


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Readers:
    """Threads fetch hosts ahead of a few readers. Slow files get a process each, and the rest take turns here."""

    def __init__(self, cache: ReadCache, count: int) -> None:
        self.stop = threading.Event()
        self._cache = cache
        self._count = count
        self._turns = threading.Semaphore(count)
        self._here = threading.Lock()

    def _read_file(self, path: str) -> HostProfile:
        try:
            with local_copy(path, self._cache, self.stop) as local, self._turns:
                if self.stop.is_set():
                    raise Unreadable("reading was interrupted")
                if self._count > 1 and _is_slow(local):
                    return _read_apart(local)
                with self._here:
                    return _read_here(local)
        except Unreadable as error:
            return HostProfile(error=str(error))

    def read(self, source: Source) -> HostProfile:
        failed: list[HostProfile] = []
        for path in source.files:
            profile = replace(self._read_file(path), name=source.name, path=path, remarks=source.remarks)
            if not profile.error:
                passed = (f"Read {path} in place of {each.path}, since {each.error}." for each in failed)
                return replace(profile, remarks=(*profile.remarks, *passed))
            failed.append(profile)
        return failed[0]


def read_profiles(
    paths: Sequence[str | Path], *, hosts: Sequence[str] = (), cache: ReadCache | None = None
) -> list[HostProfile]:
    """One profile for each host under `paths` that matches a pattern of `hosts`.

    A host that cannot be read has its `error` set; if none can, that is an `InputError`.
    """
    sources = locate(paths, hosts)
    count = min(len(sources), _cores(), _MOST_READERS)
    readers = _Readers(cache or ReadCache(), count)
    if len(sources) == 1:
        profiles = [readers.read(sources[0])]
    else:
        fetchers = _FETCHED_AHEAD if any(is_remote(each.files[0]) for each in sources) else 0
        with ThreadPoolExecutor(count + fetchers) as pool:
            try:
                profiles = list(pool.map(readers.read, sources))
            finally:
                readers.stop.set()
                pool.shutdown(cancel_futures=True)
    if all(profile.error for profile in profiles):
        others = f" (nor {len(profiles) - 1} more)" if len(profiles) > 1 else ""
        raise InputError(f"cannot read {profiles[0].path}{others}: {profiles[0].error}")
    return profiles
