"""Where ranks leave notes for each other: scopes of entries, which are only ever appended."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable

from perseus.transport.messages import LARGEST_MESSAGE, BadMessageError, Header

LARGEST_ENTRY = LARGEST_MESSAGE // 4

Reply = Callable[[Header, bytes], None]


@dataclasses.dataclass(frozen=True)
class _Reader:
    start: int
    until: int
    exits_known: int
    answer: Reply


class KeyValueStore:
    def __init__(self) -> None:
        self.scopes: dict[str, list[tuple[str, bytes]]] = collections.defaultdict(list)
        self._readers: dict[str, list[_Reader]] = collections.defaultdict(list)
        self._exited: list[tuple[int, str]] = []

    def serve(self, request: Header, body: bytes, reply: Reply) -> None:
        """A read is answered once the scope has `until` entries, or another rank has exited."""

        def answer(header: Header, body: bytes = b"") -> None:
            reply({"kind": "answer", "id": request.get("id"), **header}, body)

        scope = str(request.get("scope"))
        numbers = [request.get(name) for name in ("start", "until", "exits_known")]
        if request["kind"] == "append" and len(body) <= LARGEST_ENTRY:
            self.append(scope, str(request.get("key")), body)
            answer({"count": len(self.scopes[scope])})
        elif request["kind"] == "read" and all(isinstance(each, int) for each in numbers):
            reader = _Reader(*numbers, answer)  # type: ignore[arg-type, call-arg]
            if not self._try_to_answer(scope, reader):
                self._readers[scope].append(reader)
        else:
            raise BadMessageError("a request that the key-value store does not know")

    def append(self, scope: str, key: str, value: bytes) -> None:
        self.scopes[scope].append((key, value))
        self._wake(scope)

    def forget(self, prefix: str) -> None:
        """The scopes whose names begin so, and whoever waits for them."""
        for by_scope in (self.scopes, self._readers):
            for name in [each for each in by_scope if each.startswith(prefix)]:
                del by_scope[name]

    def note_exit(self, rank: int, host: str) -> None:
        self._exited.append((rank, host))
        for scope in list(self._readers):
            self._wake(scope)

    def _wake(self, scope: str) -> None:
        for reader in self._readers.pop(scope, ()):
            if not self._try_to_answer(scope, reader):
                self._readers[scope].append(reader)

    def _try_to_answer(self, scope: str, reader: _Reader) -> bool:
        entries = self.scopes[scope]
        if len(entries) < reader.until and len(self._exited) <= reader.exits_known:
            return False
        sizes, body = [], bytearray()
        for key, value in entries[reader.start :]:
            if len(body) >= LARGEST_ENTRY:
                break
            sizes.append((key, len(value)))
            body += value
        reader.answer({"sizes": sizes, "count": len(entries), "exited": self._exited}, bytes(body))
        return True
