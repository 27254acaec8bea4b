"""`link_rate`: one link that all the processes of this machine share, in both directions."""

import fcntl
import os
import time


class SharedLink:
    """A file holds the time until which the link is booked. Messages cross it one after another."""

    def __init__(self, path: str, bits_per_second: int) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._rate = bits_per_second

    def book(self, size: int) -> int:
        """When a message that is sent now has crossed, by `time.monotonic_ns`, which all processes share."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            booked = int.from_bytes(os.pread(self._file, 16, 0), "big")
            crossed = max(booked, time.monotonic_ns()) + 8 * size * 10**9 // self._rate
            os.pwrite(self._file, crossed.to_bytes(16, "big"), 0)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        return crossed


def wait_until(moment: int) -> None:
    time.sleep(max(0, moment - time.monotonic_ns()) / 1e9)
