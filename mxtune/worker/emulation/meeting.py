"""How emulated hosts agree and wait for each other: over plain sockets, so that the runtime carries the cases alone."""

import errno
import socket
import struct
import time

from mxtune.worker.status import WorkerError

_NUMBER = struct.Struct("!d")


class Meeting:
    """A star around rank 0. Making it waits for every host, however long: the driver keeps the start timeout."""

    def __init__(self, address: str, port: int, rank: int, size: int) -> None:
        self._leads = rank == 0
        self._links = _accept(port, size - 1) if self._leads else [_connect(address, port)]
        for link in self._links:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def highest(self, number: float) -> float:
        try:
            if self._leads:
                number = max(number, *map(_receive, self._links))
            for link in self._links:
                link.sendall(_NUMBER.pack(number))
            return number if self._leads else _receive(self._links[0])
        except (OSError, struct.error):
            raise WorkerError("crashed", "connection closed by peer") from None


def _receive(link: socket.socket) -> float:
    return float(_NUMBER.unpack(link.recv(_NUMBER.size, socket.MSG_WAITALL))[0])


def _accept(port: int, count: int) -> list[socket.socket]:
    try:
        server = socket.create_server(("", port), backlog=count)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise WorkerError("cluster", f"port {port} is already in use") from None
    with server:
        return [server.accept()[0] for _ in range(count)]


def _connect(address: str, port: int) -> socket.socket:
    while True:
        try:
            return socket.create_connection((address, port))
        except ConnectionRefusedError:
            time.sleep(0.01)
