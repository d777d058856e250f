"""The framing of messages on a daemon's Unix socket."""

import struct

VERSION = 11
ERROR, JOIN, WELCOME, REGION, READY, ALLOC, FREE, GOODBYE, TIMING = range(1, 10)


def header(kind, length, version=VERSION):
    return b"xpd\n" + struct.pack("<HHI", version, kind, length)


def message(kind, body=b"", version=VERSION):
    return header(kind, len(body), version) + body
