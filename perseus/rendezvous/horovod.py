"""Rendezvous through the HTTP server that Horovod's own launcher keeps for a job on Gloo."""

from __future__ import annotations

import contextlib
import http.client
import time
import urllib.parse
from collections.abc import Mapping, Sequence

from perseus.errors import StartError
from perseus.quoting import shorten
from perseus.rendezvous.base import Rendezvous
from perseus.rendezvous.detection import whole_number
from perseus.rendezvous.polling import PollingRendezvous
from perseus.settings import HOROVOD_SERVER_VARIABLE
from perseus.transport import resources

_REQUEST_SECONDS = 10.0
# The server has a backlog of five, and drops requests when a large job starts.
_PAUSES = (0, 0.1, 0.3, 1, 2)
_ADVICE = "Start the job with perseusrun, which takes the same flags"


class _HttpStore:
    def __init__(self, address: str, port: int) -> None:
        self._address, self._port = address, port

    def put(self, key: str, value: bytes) -> None:
        self._request("PUT", key, value)

    def get(self, key: str) -> bytes | None:
        return self._request("GET", key, None)

    def _request(self, method: str, key: str, body: bytes | None) -> bytes | None:
        path = "/perseus/" + urllib.parse.quote(key, safe="")  # a scope and a key
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                server = http.client.HTTPConnection(self._address, self._port, _REQUEST_SECONDS)
                with contextlib.closing(server):
                    server.request(method, path, body)
                    response = server.getresponse()
                    if response.status == http.client.OK:
                        return response.read()
                    if response.status == http.client.NOT_FOUND and body is None:
                        return None
                    failure = f"it answers with status {response.status}"
            except (OSError, OverflowError, UnicodeError, http.client.HTTPException) as error:
                if resources.is_shortage(error):
                    raise
                failure = shorten(str(error))
        raise StartError(
            f"cannot use horovodrun's server at {self._address}:{self._port}: {failure}. {_ADVICE}"
        )


def through_horovodrun(
    environment: Mapping[str, str], rank: int, size: int, among: Sequence[int] | None
) -> Rendezvous:
    if environment.get("HOROVOD_ELASTIC", "0") != "0":
        raise StartError(f"Horovod's own launcher cannot run an elastic job of Perseus. {_ADVICE}")
    port = whole_number(environment, "HOROVOD_GLOO_RENDEZVOUS_PORT")
    rendezvous = PollingRendezvous(
        _HttpStore(environment[HOROVOD_SERVER_VARIABLE], port), rank, size, among
    )
    rendezvous.given_host = environment.get("HOROVOD_HOSTNAME")
    rendezvous.takes_port = True
    return rendezvous
