"""A worker's end of an elastic job. perseus/launch/elastic/generations.py is the launcher's."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
import traceback
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from perseus import settings, strategy
from perseus.errors import HorovodInternalError, SettingsError, StartError
from perseus.rendezvous import mpi_guard
from perseus.rendezvous.key_value import KeyValueRendezvous
from perseus.rendezvous.kv_client import Client
from perseus.runtime import crash, startup
from perseus.runtime.job import Job
from perseus.transport import resources
from perseus.transport.messages import Header

# The launcher decides how long a wait lasts, and the agent ends this process if that is lost.
_FOR_EVER = 1e8
_REPORT_SECONDS = 2.0
_NEWCOMERS_SECONDS = 60.0
_LONGEST_BEAT = 1.0
_BEATS_IN_TIMEOUT = 5
_POLL_SECONDS = 0.02
_LONGEST_ERROR = 4000


class Worker:
    def __init__(self) -> None:
        self.has_state = False  # it has been in step with the others
        self.commits = 0  # in this generation
        self._directory = Path(os.environ[settings.AGENT_VARIABLE])
        self._number = int(os.environ[settings.WORKER_VARIABLE])
        self._process_id = os.getpid()
        self._client = Client.of_agent(self._directory)
        self._generation = 0
        self._is_connecting = self._is_finished = False
        self._error = ""
        self._news: Header = {}
        resources.start_thread("perseus-elastic", self._listen)
        crash.on_crash(self._report_exception)

    def _ask(self, client: Client, about: str, seconds: float, **more: Any) -> Header:
        request = {
            "kind": "elastic",
            "about": about,
            "worker": self._number,
            "generation": self._generation,
            "commits": self.commits,
            "has_state": self.has_state,
            "is_connecting": self._is_connecting,
            "is_finished": self._is_finished,
        }
        return client.ask({**request, **more}, b"", seconds)[0]

    def _listen(self) -> None:
        """Asking again and again is also how the launcher knows that this worker is alive."""
        timeout = settings.read_or_none(os.environ, "timeout") or _FOR_EVER
        seconds = min(_LONGEST_BEAT, timeout / _BEATS_IN_TIMEOUT)
        with contextlib.suppress(StartError):
            client = Client.of_agent(self._directory)
            while True:
                with contextlib.suppress(TimeoutError):
                    answer = self._ask(client, "news", seconds, known=self._news)
                    self._news = answer.get("news", self._news)
                    time.sleep(0 if "news" in answer else seconds)

    @property
    def news(self) -> Header:
        """Of the generation that this worker is in."""
        news = self._news
        return news if news.get("generation") == self._generation else {}

    def await_news(self) -> Header:
        """`news`, but after any newcomers that are starting have come."""
        deadline = time.monotonic() + _NEWCOMERS_SECONDS
        while (
            not self.news
            and time.monotonic() < deadline
            and self._ask(self._client, "outlook", _FOR_EVER).get("expects_news")
        ):
            time.sleep(_POLL_SECONDS)
        return self.news

    def note_error(self, error: Exception) -> None:
        """It is the reason for the next `start_job`."""
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        self._error = "".join(lines).rstrip()[-_LONGEST_ERROR:]

    def report(self, is_finished: bool) -> None:
        if is_finished != self._is_finished:
            self._is_finished = is_finished
            self._tell("progress")

    def _tell(self, about: str, **more: Any) -> None:
        with contextlib.suppress(StartError, TimeoutError):
            self._ask(self._client, about, _REPORT_SECONDS, **more)

    def _report_exception(self, error: BaseException) -> None:
        """The others need not wait until this process has exited."""
        if self._process_id == os.getpid():
            text = f"{type(error).__name__}: {error}".partition("\n")[0][:_LONGEST_ERROR]
            is_consequence = isinstance(error, HorovodInternalError)
            failure = error.failure if isinstance(error, HorovodInternalError) else None
            encoded = failure.to_json() if failure else None
            self._tell("exception", exception=text, is_consequence=is_consequence, failure=encoded)

    def start_job(self) -> Job:
        """Waits for the next generation. Exits if that has no place for this worker."""
        while True:
            self._is_finished = False
            place = self._ask(self._client, "door", _FOR_EVER, error=self._error)
            if place.get("is_dismissed"):
                sys.exit(0)
            self._error, self.commits, self._is_connecting = "", 0, True
            self._generation = place["generation"]
            os.environ.update(place["variables"])
            mpi_guard.watch(len(place["members"]))
            try:
                return self._connect(place["members"])
            except (StartError, SettingsError) as error:
                # These settings have served so far, so it is a newcomer's that are bad.
                if isinstance(error, SettingsError) and not self.has_state:
                    raise
                self.note_error(error)
            finally:
                self._is_connecting = False

    def _connect(self, members: list[int]) -> Job:
        """On a thread, since Gloo would wait minutes for a worker that is lost meanwhile."""
        client, started = Client.of_agent(self._directory), Future[Job]()
        name, environment = f"generation {self._generation}", strategy.environment()

        def start() -> None:
            try:
                rendezvous = KeyValueRendezvous(
                    client, self._number, max(members) + 1, members, name
                )
                rendezvous.given_host, rendezvous.is_elastic = environment["HOROVOD_HOSTNAME"], True
                started.set_result(startup.start_at(rendezvous, environment))
            except BaseException as error:
                started.set_exception(error)
            finally:
                client.close()

        resources.start_thread("perseus-start", start)
        try:
            while not wait([started], _POLL_SECONDS).done:
                if self.news.get("is_void"):
                    raise StartError("a worker was lost while the others were connecting")
        except BaseException:
            client.interrupt()
            started.add_done_callback(_discard)
            raise
        return started.result()


def _discard(started: Future[Job]) -> None:
    if not started.exception():
        started.result().engine.fail("it has given up on this generation")
        started.result().close()


@functools.cache
def _worker() -> Worker:
    return Worker()


def worker() -> Worker | None:
    """None unless the launcher is elastic."""
    return _worker() if os.environ.get(settings.WORKER_VARIABLE) else None
