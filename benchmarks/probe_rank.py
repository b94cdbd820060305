"""One of two ranks, which measure the round trip and the throughput of a TCP connection."""

from __future__ import annotations

import os
import socket
import statistics
import time

from timing import WORLD, tell

ROUND_TRIPS = 11
BYTES = 10_000_000


def connect() -> socket.socket:
    if WORLD.rank == 1:
        return socket.create_connection(WORLD.bcast(None))
    with socket.create_server((os.environ["MASTER_ADDR"], 0)) as server:
        WORLD.bcast(server.getsockname())
        return server.accept()[0]


def seconds_to_receive(connection: socket.socket, count: int) -> float:
    started = time.perf_counter()
    connection.recv(count, socket.MSG_WAITALL)
    return time.perf_counter() - started


def answer(connection: socket.socket) -> None:
    for _ in range(ROUND_TRIPS):
        connection.sendall(connection.recv(1))
    connection.sendall(bytes(2 * BYTES))
    connection.recv(1)  # sleeps until the other rank has closed


def ask(connection: socket.socket) -> None:
    trips = []
    for _ in range(ROUND_TRIPS):
        connection.sendall(b"?")
        trips.append(seconds_to_receive(connection, 1))
    seconds_to_receive(connection, BYTES)  # while TCP finds the rate
    megabits = 8 * BYTES / seconds_to_receive(connection, BYTES) / 1e6
    tell(**{"ms": statistics.median(trips) * 1e3, "Mbit/s": megabits})


if __name__ == "__main__":
    with connect() as connection:
        (answer if WORLD.rank else ask)(connection)
