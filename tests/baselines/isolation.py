"""A network namespace with nothing but loopback, for programs that listen on every interface.

As a program, inside a new namespace: bring loopback up, then run the arguments, if any.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1
IFREQ = struct.Struct("16sH22x")
ENTER = ["unshare", "-rn", sys.executable, os.path.abspath(__file__)]


def interface_flags(request: int, name: str, flags: int = 0) -> int:
    with socket.socket() as handle:
        return IFREQ.unpack(fcntl.ioctl(handle, request, IFREQ.pack(name.encode(), flags)))[1]


def only_loopback() -> bool:
    names = (name for _, name in socket.if_nameindex())
    return [name for name in names if interface_flags(SIOCGIFFLAGS, name) & IFF_UP] == ["lo"]


def isolate() -> bool:
    """Starts this program again in a namespace, if it needs one. False if none is permitted."""
    if only_loopback():
        return True
    try:
        subprocess.run(ENTER, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    os.execvp(ENTER[0], [*ENTER, sys.executable, *sys.argv])


if __name__ == "__main__":
    interface_flags(SIOCSIFFLAGS, "lo", interface_flags(SIOCGIFFLAGS, "lo") | IFF_UP)
    if not only_loopback():
        sys.exit("isolation: an interface other than loopback is up")
    if sys.argv[1:]:
        os.execv(sys.argv[1], sys.argv[1:])
