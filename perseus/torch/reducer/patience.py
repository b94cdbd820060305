"""How long backward waits for its round, before it leaves that to another thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection

from perseus.torch import cuda

_LEAST, _FIRST, _MOST = 0.05, 1.0, 8.0


class Patience:
    """It changes no result. It grows if ranks were only late, and shrinks if they never came."""

    def __init__(self) -> None:
        self.seconds, self._has_run_out = _FIRST, False

    def hand_over(self, wait: Callable[[], None], gpus: Collection[int]) -> None:
        def work() -> None:
            with contextlib.ExitStack() as stack:
                for stream in streams:
                    stack.enter_context(stream)
                wait()

        self._has_run_out = True
        streams = [cuda.current_stream_for_later(gpu) for gpu in gpus]
        threading.Thread(target=work, name="perseus-round", daemon=True).start()

    def note_vote(self, is_even: bool) -> None:
        if self._has_run_out:
            self.seconds = min(max(self.seconds * (2 if is_even else 1 / 4), _LEAST), _MOST)
            self._has_run_out = False
