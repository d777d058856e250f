"""An expertctl that must leave nothing behind, and a mock daemon for it to ask."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from harness.build import BIN
from harness.pool import until

TIMEOUT = 120
SMALL = "--hidden 300 --experts 10 --top-k 3 --pairs 3 --replays 2 --sets 2"
ENDLESS = "bench --ranks 2 --tokens 128 --pairs 1024 --replays 1024 --hidden 2048"
TIMES = ("dispatch_us", "combine_us", "pair_us", "floor_us")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def wait_until(condition):
    return until(condition, "the condition holds", TIMEOUT)


class Ctl:
    """One expertctl, in a Unix session and a temporary folder of its own."""

    def __init__(self, line, env=None, program=BIN / "expertctl"):
        self.folder = Path(tempfile.mkdtemp(prefix="xpd-", dir="/tmp"))
        self.process = subprocess.Popen(
            [program, *shlex.split(line)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, "TMPDIR": str(self.folder), **(env or {})},
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        self.process.communicate(timeout=TIMEOUT)
        shutil.rmtree(self.folder)

    def children(self):
        """The names of its live descendants, by process id."""
        found = {}
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                head, _, tail = path.read_text().rpartition(") ")
                state, _, _, session = tail.split()[:4]
                if int(session) == self.process.pid and state != "Z":
                    found[int(path.parent.name)] = head.partition("(")[2]
        found.pop(self.process.pid, None)
        return found

    def await_two_ranks(self, nodes=1):
        """Returns the ranks' process ids and the daemons'."""
        children = wait_until(lambda: len(found := self.children()) == nodes + 2 and found)
        daemons = [pid for pid, name in children.items() if name == "expertd"]
        assert len(daemons) == nodes, children
        return sorted(set(children) - set(daemons)), daemons

    def finish(self):
        out, err = self.process.communicate(timeout=TIMEOUT)
        assert self.children() == {}, err
        assert list(self.folder.iterdir()) == [], err
        return subprocess.CompletedProcess(self.process.args, self.process.returncode, out, err)


def run(line, **options):
    with Ctl(line, **options) as ctl:
        return ctl.finish()


def results(line, **options):
    done = run(f"{line} --json", **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    report = json.loads(done.stdout)
    assert report["device_name"]
    for result in report["results"]:
        assert result["checked"]
        assert all(result[field] > 0 for field in TIMES), result
    return report["results"]


@contextlib.contextmanager
def mock_control(**methods):
    """Gives the address of a Control service whose methods return encoded replies."""
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(lambda *_, method=method: method())
        for name, method in methods.items()
    }
    service = grpc.method_handlers_generic_handler("expertd.v1.Control", handlers)
    server = grpc.server(ThreadPoolExecutor(2), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()
