"""Runs ucx_perftest on loopback TCP, with the daemon's segment sizes."""

import csv
import os
import socket
import subprocess
import time
from dataclasses import dataclass

TIMEOUT = 120


@dataclass(frozen=True)
class Perftest:
    program: str
    # Its server listens on every interface. Unless that is safe, one process talks to itself.
    two_processes: bool

    def bandwidth(self, size: int, total: int, protocol: str) -> float:
        """In GB/s. The protocol is "eager", or "default" for UCX's own choice."""
        variables = {"UCX_RNDV_THRESH": "inf"} if protocol == "eager" else {}
        row = self._run("ucp_am_bw", size, max(total // size, 16), variables)
        return size / float(row["overall_lat"]) / 1000

    def latency(self, size: int, messages: int) -> float:
        """The median one-way time of eager messages, in microseconds."""
        row = self._run("ucp_am_lat", size, messages, {"UCX_RNDV_THRESH": "inf"})
        return float(row.get("50.0_percentile_lat") or row["typical_lat"])

    def _run(self, test: str, size: int, messages: int, variables: dict) -> dict[str, str]:
        env = {"UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K", **os.environ}
        env |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", **variables}
        flags = f"-t {test} -s {size} -n {messages} -w {messages // 10 + 1} -f -v".split()
        done = self._pair(flags, env) if self.two_processes else self._client(["-l", *flags], env)
        lines = [line.strip() for line in done.stdout.splitlines()]
        table = [line for line in lines if line.startswith("iterations,") or line[:1].isdigit()]
        if done.returncode != 0 or len(table) < 2:
            raise RuntimeError(f"ucx_perftest {' '.join(flags)} failed:\n{done.stdout}")
        return list(csv.DictReader(table))[-1]

    def _client(self, flags: list[str], env: dict) -> subprocess.CompletedProcess:
        return subprocess.run(
            [self.program, *flags],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT,
            check=False,
        )

    def _pair(self, flags: list[str], env: dict) -> subprocess.CompletedProcess:
        with socket.socket() as held:  # Bound but not listening, so only the server can take it.
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
            flags = [*flags, "-p", str(held.getsockname()[1])]
            quiet = subprocess.DEVNULL
            with subprocess.Popen([self.program, *flags], env=env, stdout=quiet) as server:
                try:
                    return self._call(server, flags, env)
                finally:
                    server.kill()

    def _call(
        self, server: subprocess.Popen, flags: list[str], env: dict
    ) -> subprocess.CompletedProcess:
        """The server serves whoever connects first, so only the client can see if it listens."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            time.sleep(0.02)
            done = self._client(["127.0.0.1", *flags], env)
            early = done.returncode != 0 and "Connection refused" in done.stdout
            if not early or server.poll() is not None or time.monotonic() > deadline:
                return done
