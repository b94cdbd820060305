"""One rank of a Pool: runs the functions that it is sent, until the pool hangs up."""

import contextlib
import gc
import os
import sys
import traceback
from multiprocessing.connection import Client

import cloudpickle

from support import gpu


def serve(address):
    pool = Client(address)
    pool.send(os.getpid())
    with contextlib.suppress(EOFError):
        while True:
            request = pool.recv_bytes()
            try:
                reply = cloudpickle.dumps((None, cloudpickle.loads(request)()))
                gpu.require_no_violations()
            except BaseException:  # pytest's own failures are no Exceptions
                reply = cloudpickle.dumps((traceback.format_exc(), None))
            pool.send_bytes(reply)


if __name__ == "__main__":
    serve(sys.argv[1])
    gc.freeze()  # collections are most of the time that an exit takes
