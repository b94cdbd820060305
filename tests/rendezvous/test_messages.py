"""The parser and the key-value store behind the launcher's sockets, on damaged and random input."""

import contextlib
import random
import struct

import pytest

from perseus.rendezvous.kv_store import KeyValueStore
from perseus.transport import messages
from perseus.transport.messages import BadMessageError, Parser, encode

VALUES = [None, True, -1, 0, 3, 2**70, 1.5, "", "a", "\udcff", [], [1], {}, {"kind": 1}]


def random_message(dice):
    header = {
        name: dice.choice(VALUES)
        for name in ("id", "scope", "key", "start", "until", "exits_known")
    }
    return {**header, "kind": dice.choice(["append", "read", "other"])}, dice.randbytes(
        dice.randrange(40)
    )


def parse_in_pieces(dice, data):
    parser, at = Parser(), 0
    while at < len(data):
        parser.feed(data[at : (at := at + dice.randint(1, 200))])
        yield from iter(parser.next, None)


@pytest.mark.parametrize("seed", range(4))
def test_fuzz(seed):
    dice, store, refusals = random.Random(seed), KeyValueStore(), 0
    for _ in range(500):
        sent = [random_message(dice) for _ in range(3)]
        data = bytearray(b"".join(encode(*each) for each in sent))
        assert list(parse_in_pieces(dice, data)) == sent
        for _ in range(dice.randrange(3)):
            at = dice.randrange(len(data))
            data[at : at + dice.randrange(3)] = dice.randbytes(dice.randrange(3))
        try:
            for message in parse_in_pieces(dice, data):
                with contextlib.suppress(BadMessageError):
                    store.serve(*message, encode)
        except BadMessageError:
            refusals += 1
    store.note_exit(0, "a")
    assert 0 < refusals < 500 and store.scopes["a"]


@pytest.mark.parametrize(
    "data",
    [
        struct.pack("<II", 2, messages.LARGEST_MESSAGE),
        struct.pack("<II", 100_000, 0) + b"[" * 100_000,
        struct.pack("<II", 2, 0) + b"[]",
        b"GET / HTTP/1.1",
    ],
    ids=["oversized", "nested", "no object", "HTTP"],
)
def test_what_is_refused(data):
    parser = Parser()
    parser.feed(data)
    with pytest.raises(BadMessageError):
        parser.next()
