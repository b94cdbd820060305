"""`delay_line.py MILLISECONDS NAME NAME` makes two interfaces, joined by a cable with that delay.

It stands in for netem, which many kernels lack. It prints a line when the interfaces exist, and
ends when its input is closed.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2

LONGEST_FRAME = 1 << 17
TICK = 0.002  # seconds; handling frames in batches leaves the cores to the ranks


def open_interface(name: str) -> int:
    """With offloads, so that TCP's segments pass uncut and with no checksum."""
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def relay(one: int, other: int, delay: float) -> None:
    in_flight: collections.deque[tuple[float, int, bytes]] = collections.deque()
    stdin = sys.stdin.fileno()
    while True:
        patience = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        readable, _, _ = select.select([one, other, stdin], [], [], patience)
        if stdin in readable:
            return
        now = time.monotonic()
        for source in readable:
            destination = other if source == one else one
            with contextlib.suppress(BlockingIOError):
                while True:
                    in_flight.append((now + delay, destination, os.read(source, LONGEST_FRAME)))
        while in_flight and in_flight[0][0] <= now:
            _, destination, frame = in_flight.popleft()
            with contextlib.suppress(OSError):  # an interface that is down loses the frame
                os.write(destination, frame)
        time.sleep(TICK)


def main(milliseconds: str, *names: str) -> None:
    one, other = map(open_interface, names)
    with contextlib.suppress(PermissionError):  # or busy ranks would lengthen the delay
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print("ready", flush=True)
    # Ticks make frames late, so take off a part: a lone frame then comes that much early.
    relay(one, other, float(milliseconds) / 1e3 - TICK / 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
