"""A client that speaks to a daemon as its peers do."""

import hashlib

from harness.control import Control
from harness.daemon import TIMEOUT
from harness.messages import VERSION


class Visitor(Control):
    def __init__(self, daemon, identity=None):
        super().__init__(daemon, identity=identity)
        self._State = self.type("PeerState")
        self.serial = 0

    def send(self, request):
        reply = self.channel.unary_unary("/expertd.v1.Peer/Sync")(request, timeout=TIMEOUT)
        return self._State.FromString(reply)

    def sync(self, **changes):
        """Sends a sound state, but for the changes, and returns the daemon's."""
        self.serial += 1
        fields = {
            "daemon": 7,
            "node": "visitor",
            "version": "0.0.1",
            "protocol": VERSION,
            "tcp_transport": "stream",
            "rails": [{"device": "lo", "address": b"unused"}],
            "serial": self.serial,
        }
        return self.send(self._State(**fields | changes).SerializeToString())


def shape_words(ranks=2, dtype=0):
    """Those of the default shape, on the CPU."""
    return [ranks, 16, 4, 64, 128, dtype, 0, 1, 0, 2] + [0] * 10


def share(**changes):
    """Rank 1 of two, waiting for the other."""
    fields = {"id": 1, "name": "visiting", "shape": shape_words(), "revision": 1}
    fields |= {"ranks": [1], "joined_ns": [1], "rails": [0], "job": "test"} | changes
    return {
        "digest": hashlib.sha256(f"default\n{fields['name']}\ntest\n".encode()).digest()
    } | fields
