"""The unit, as systemd-analyze reads it, and the notice that it waits for."""

import re
import socket

import pytest
from deploy_tools import DEPLOY, PATIENCE, attempt, run

from harness.build import DAEMON
from harness.daemon import Daemon


@pytest.fixture
def unit(tmp_path):
    """With a program that exists."""
    text = (DEPLOY / "systemd/expertd.service").read_text()
    (tmp_path / "expertd.service").write_text(text.replace("/usr/local/bin/expertd", str(DAEMON)))
    return tmp_path / "expertd.service"


def test_systemd_finds_nothing_wrong(unit):
    result = attempt("systemd-analyze", "verify", "--recursive-errors=no", unit)
    assert result.returncode == 0 and "expertd" not in result.stderr, result.stderr


def test_it_is_hardened(unit):
    report = run("systemd-analyze", "security", "--offline=yes", unit)
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) < 2.5


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_is_told_once_it_serves(tmp_path_factory, abstract):
    path = str(tmp_path_factory.mktemp("notify") / "socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" * abstract + path)
        manager.settimeout(PATIENCE)
        with Daemon(env={"NOTIFY_SOCKET": "@" * abstract + path}):
            assert manager.recv(64) == b"READY=1"


def test_the_watchdog_is_fed_while_the_daemon_serves(unit, folder):
    assert re.search(r"^WatchdogSec=\d+$", unit.read_text(), re.MULTILINE)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(folder / "notify"))
        manager.settimeout(PATIENCE)
        with Daemon(env={"NOTIFY_SOCKET": str(folder / "notify"), "WATCHDOG_USEC": "200000"}):
            assert [manager.recv(64) for _ in range(4)] == [b"READY=1"] + [b"WATCHDOG=1"] * 3
