"""Only a caller that holds the job's secret gets a control link."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from perseus.errors import StartError
from perseus.transport import between_hosts, handshake

SECRET = b"the job's secret"


def test_strangers_neither_get_in_nor_hold_up_a_rank():
    with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(1) as thread:
        listener = cleanup.enter_context(between_hosts.listen("127.0.0.1", 0, False))
        address = listener.getsockname()
        admitted = thread.submit(handshake.admit, listener, SECRET, [3], cleanup)

        def call(secret, rank):
            return between_hosts.call([address[0]], address[1], secret, rank)

        for words in (b"", b"GET / HTTP/1.1\r\n\r\n", bytes(5000)):
            cleanup.enter_context(socket.create_connection(address)).sendall(words)
        for secret, rank in ((b"another job's", 3), (SECRET, 4)):
            with pytest.raises(StartError, match="cannot reach rank 0"):
                call(secret, rank)
        link = cleanup.enter_context(call(SECRET, 3))
        links = admitted.result(30)
        assert list(links) == [3]
        assert links[3].getpeername() == link.getsockname()


def test_a_rank_does_not_trust_a_listener_of_another_job():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(bytes(100))
        with pytest.raises(ConnectionError, match="not part of this job"):
            handshake.greet(ours, SECRET, 1)
