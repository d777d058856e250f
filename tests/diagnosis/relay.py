"""Usage: relay.py INTERFACE SECONDS INTERFACE SECONDS

Passes frames between two interfaces, and holds those from each for that long. It stands in for
netem, which many kernels lack, and ends when its input does.
"""

import select
import socket
import sys
import time
from collections import deque

ALL_PROTOCOLS, SOL_PACKET, PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING = 3, 263, 15, 23


def open_port(name):
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)  # Keeps offloaded checksums and segments valid.
    port.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
    port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
    port.bind((name, ALL_PROTOCOLS))
    return port


def main():
    ports = [open_port(name) for name in sys.argv[1::2]]
    delays = [float(seconds) for seconds in sys.argv[2::2]]
    queues = [deque(), deque()]
    print(flush=True)
    while True:
        due = [max(queue[0][0] - time.monotonic(), 0) for queue in queues if queue]
        ready = select.select([sys.stdin, *ports], [], [], min(due, default=None))[0]
        if sys.stdin in ready:
            return
        for side, queue in enumerate(queues):
            if ports[side] in ready:
                queue.append((time.monotonic() + delays[side], ports[side].recv(1 << 17)))
            while queue and queue[0][0] <= time.monotonic():
                ports[1 - side].send(queue.popleft()[1])


if __name__ == "__main__":
    main()
