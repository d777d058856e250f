#!/usr/bin/env python3
"""Compare shipping on loopback with as many bare TCP or TLS streams, and with UCX's TCP.

The link is a probe's burst, and the parcel one dispatch, timed from the start of its publish. The
bare streams each send one buffer over and over, of the size that the probe cycles through.
The programs take turns, so that all meet the same noise. Each figure is the median of the rounds.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from baselines.arguments import positive  # noqa: E402
from harness.build import BIN  # noqa: E402
from harness.certificates import Authority, Identity  # noqa: E402
from harness.cluster import UCX, Cluster, Topology  # noqa: E402

CHUNK, BUFFER = 255 << 10, 4 << 20
PAIRS = {1: 64, 16: 32, 128: 8, 2048: 1}  # By tokens.


def stream_end(line: socket.socket, sends: bool, tls: Identity | None, job: tuple) -> None:
    start, room_bytes, total, core = job
    os.sched_setaffinity(0, {core})
    if tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if sends else ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.cert, tls.key)
        context.load_verify_locations(tls.ca)
        name = "expertd" if sends else None
        line = context.wrap_socket(line, server_side=not sends, server_hostname=name)
    room = memoryview(bytearray(b"x" * room_bytes))
    line.setblocking(False)  # It spins, since waking a core for each packet would halve the rate.
    start.wait()
    moved = 0
    while moved < total:
        part = room[moved % room_bytes :][: min(CHUNK, total - moved)]
        try:
            moved += line.send(part) if sends else line.recv_into(part) or sys.exit("it has ended")
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            os.sched_yield()
    start.wait()


def bare_streams(streams: int, tls: Identity | None, total: int) -> float:
    forking = multiprocessing.get_context("fork")
    start = forking.Barrier(2 * streams + 1)
    job, ends = (start, BUFFER // streams, total // streams), []
    cores = itertools.cycle(os.sched_getaffinity(0))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for _ in range(streams):
            with socket.create_connection(server.getsockname()) as out, server.accept()[0] as back:
                for line in (out, back):
                    arguments = line, line is out, tls, (*job, next(cores))
                    ends.append(forking.Process(target=stream_end, args=arguments))
                    ends[-1].start()
    start.wait()
    began = time.perf_counter_ns()
    start.wait()
    took = time.perf_counter_ns() - began
    for end in ends:
        end.join()
    return total / took


def output_of(*command: object) -> dict:
    words = [str(word) for word in command]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)


def pair_us(cluster: Cluster, tokens: int) -> float:
    flags = (
        f"bench --nodes 2 --ranks 2 --tokens {tokens} --pairs {PAIRS[tokens]} --replays 5 --json"
    )
    commands = [
        [
            BIN / "expertctl",
            *flags.split(),
            f"--node-rank={node}",
            f"--socket={cluster[node].socket}",
        ]
        for node in (0, 1)
    ]
    with subprocess.Popen(commands[1], stdout=subprocess.DEVNULL):
        return output_of(*commands[0])["results"][0]["pair_us"]


def daemons(flags: tuple, tls: Identity | None, args: argparse.Namespace) -> dict[str, float]:
    own = tls.flags if tls else []
    with Cluster(Topology(2), *flags, *own) as cluster:
        sockets = "--from", cluster[0].socket, "--to", cluster[1].socket
        parcel = output_of(BIN / "ship_rate", *sockets, "--tokens", 64 * args.mib)
        burst = "--mode", "burst", "--messages", (16 * args.mib << 20) // CHUNK, "--json", *own
        probe = output_of(BIN / "expertctl", "--addr", cluster[0].address, "probe", *burst)
        return {
            "link_gb_s": probe["runs"][0]["bytes_per_second"] / 1e9,
            "parcel_gb_s": parcel["bytes"] / statistics.median(parcel["replays_ns"]),
            **{f"pair_{tokens}_us": pair_us(cluster, tokens) for tokens in args.tokens},
        }


def one_round(tls: Identity, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    streams, total = ("--tcp-streams", args.streams), 16 * args.mib << 20
    return {
        "bare_tcp": {"link_gb_s": bare_streams(args.streams, None, total)},
        "stream": daemons(streams, None, args),
        "ucx": daemons(UCX, None, args),
        "bare_tls": {"link_gb_s": bare_streams(args.streams, tls, total)},
        "stream_tls": daemons(streams, tls, args),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument("--streams", type=positive, default=1, help="default: 1")
    parser.add_argument("--mib", type=positive, default=64, help="of the parcel (default: 64)")
    parser.add_argument("--tokens", type=int, nargs="+", choices=PAIRS, default=[*PAIRS])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tls = Authority(folder).daemon()
        rounds = [one_round(tls, args) for _ in range(args.rounds)]
    for name, figures in rounds[0].items():
        medians = {key: statistics.median(each[name][key] for each in rounds) for key in figures}
        print(json.dumps({"transport": name} | {k: round(v, 3) for k, v in medians.items()}))


if __name__ == "__main__":
    main()
