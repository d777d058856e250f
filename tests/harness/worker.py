"""A rank's process: runs the functions that arrive on a descriptor, until that closes."""

import faulthandler
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from harness.rank import Rank


def serve(connection):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    me = None
    connection.send((True, os.getpid()))
    while True:
        try:
            request = connection.recv_bytes()
        except (EOFError, ConnectionError):
            break
        try:
            identity, function = pickle.loads(request)
            me = me or Rank(*identity)
            if function:
                reply = True, function(me)
            else:
                reply, me = (True, me.close()), None
        except Exception:
            reply = False, traceback.format_exc()
        connection.send(reply)
        if not reply[0]:
            break  # Leaving releases the ranks that wait for this one.
    if me:
        me.close()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
