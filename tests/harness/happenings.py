"""What the tests of events, files of records and metrics make happen."""

import contextlib
import json
import shutil

import pytest

import expertd
from harness.pool import until

HOSTILE = '../é "日本" \\n\\ %s{a="b"},'


def program(name):
    """Skips the test without it."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def lone_rank(daemon, name):
    """A group of one rank, in this process."""
    shape = {"experts": 2, "top_k": 1, "hidden": 16, "max_tokens": 1, "dtype": "float32"}
    return expertd.join(name, rank=0, ranks=1, socket=daemon.socket, device="cpu", **shape)


@contextlib.contextmanager
def stalled(ranks, late):
    """The others wait for that rank until the block ends."""
    waiting = ranks.without(late).start(lambda me: me.group.round() and None)
    yield
    ranks.only(late).round()
    waiting.result()


def past_events(daemon, *flags):
    result = daemon.ctl("events", "--once", "--json", *flags)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def until_logged(daemon, words, times=1):
    until(lambda: daemon.log().count(words) >= times, lambda: f"{words!r} is in {daemon.log()}")
