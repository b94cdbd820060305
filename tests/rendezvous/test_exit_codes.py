"""What exit handlers learn of the code that the process ends with."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.oldest

_START = """
import atexit, contextlib, sys
from perseus.runtime import crash
crash.watch_exit_codes()
atexit.register(lambda: print(crash.exit_code()))
"""
_CAUGHT = "try: sys.exit(2)\nexcept SystemExit as error: "


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit('text')",
        "exit(4)",
        "with contextlib.contextmanager(lambda: (yield))(): sys.exit(3)",
        "import asyncio\nasync def main(): sys.exit(3)\nasyncio.run(main())",
        f"{_CAUGHT}kept = error; raise",
        f"{_CAUGHT}kept = error, error.code",
        f"{_CAUGHT}sys.exit(0)",
        f"{_CAUGHT}raise SystemExit",
    ],
)
def test_it_is_the_real_one(ending):
    command = [sys.executable, "-c", _START + ending]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.stdout == f"{process.returncode}\n", process.stderr
