"""What the tests of bench and demo share: an expertctl that must leave nothing behind."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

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

    def __init__(self, line, env=None):
        self.folder = Path(tempfile.mkdtemp(prefix="xpd-", dir="/tmp"))
        self.process = subprocess.Popen(
            [BIN / "expertctl", *shlex.split(line)],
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

    def await_two_ranks(self):
        """Returns the ranks' process ids and the daemon's."""
        children = wait_until(lambda: len(found := self.children()) == 3 and found)
        (daemon,) = (pid for pid, name in children.items() if name == "expertd")
        return sorted(set(children) - {daemon}), daemon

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
