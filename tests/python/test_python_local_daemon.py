"""expertd.local_daemon(): private, and never outliving its owner."""

import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from small_layer import expected, inputs, on_each_rank, run_experts

import expertd
from harness.build import BIN
from harness.pool import until

OWNER = """
import os, signal, sys, time, expertd
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
socket = expertd.local_daemon().socket  # Nobody holds the daemon.
if os.fork() == 0:  # It exits in the ordinary way, which must stop nothing.
    sys.exit()
os.wait()
if os.fork() == 0:  # It outlives its parent, with all the parent's descriptors.
    os.read(0, 1)
    os._exit(0)
signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
print(socket, flush=True)
while True:
    time.sleep(0.01)
"""


def processes_of(socket):
    """The live processes that name the socket: its keeper, then its daemon."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            words = path.read_bytes().split(b"\0")
        except OSError:
            continue
        if os.fsencode(socket) in words:
            found.append((words[0].endswith(b"/expertd"), int(path.parent.name)))
    return [pid for _, pid in sorted(found)]


def is_gone(socket):
    return not processes_of(socket) and not Path(socket).parent.exists()


def serves(socket):
    def layer(group):
        batch = group.dispatch(*inputs(group.rank))
        out = group.combine(run_experts(group, batch), batch)
        assert_array_equal(out, expected(*inputs(group.rank)))

    on_each_rank(socket, layer)


def test_it_serves_until_it_is_closed_whatever_the_variables_say(monkeypatch):
    monkeypatch.setenv("EXPERTD_TLS_CERT", "/missing.pem")
    with ThreadPoolExecutor(1) as thread:  # The thread that starts it need not last.
        daemon = thread.submit(expertd.local_daemon, "--node", "notebook").result()
    monkeypatch.undo()
    with daemon, expertd.local_daemon() as other:
        assert (daemon.socket, daemon.address) != (other.socket, other.address)
        assert Path(daemon.socket).parent.stat().st_mode & 0o777 == 0o700
        assert daemon.address.startswith("127.0.0.1:")
        serves(daemon.socket)
        command = [BIN / "expertctl", "--addr", daemon.address, "status", "--timeout", "25"]
        assert "notebook" in subprocess.check_output(command, text=True)
    assert is_gone(daemon.socket) and is_gone(other.socket)
    daemon.close()
    assert daemon.log().endswith("stopped\n")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGUSR1], ids=["killed", "exits"])
def test_it_ends_with_its_owner_and_not_before(ending):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", OWNER], start_new_session=True, **pipes) as owner:
        try:
            socket = owner.stdout.readline().strip()
            os.killpg(owner.pid, signal.SIGINT)  # As Ctrl-C does.
            assert "interrupted" in owner.stdout.readline()
            serves(socket)
            assert len(processes_of(socket)) == 2
            owner.send_signal(ending)
            owner.wait(60)
            until(lambda: is_gone(socket), "the daemon and its folder have gone")
        finally:
            owner.kill()


def test_it_ends_with_its_keeper():
    with expertd.local_daemon() as daemon:
        keeper, _ = processes_of(daemon.socket)
        os.kill(keeper, signal.SIGKILL)
        until(lambda: not processes_of(daemon.socket), "the daemon has gone")
    assert is_gone(daemon.socket)


def test_a_long_temporary_path_does_not_stop_it(monkeypatch, tmp_path):
    (folder := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with expertd.local_daemon() as daemon:
        serves(daemon.socket)


def test_bad_flags_are_named_and_leave_nothing(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with pytest.raises(expertd.NoDaemonError, match="--no-such-flag"):
            expertd.local_daemon("--no-such-flag")
        with pytest.raises(expertd.InvalidError, match=r"flags\[1\] is 5, but must be text"):
            expertd.local_daemon("--stall-after", 5)
        with pytest.raises(expertd.InvalidError, match="chooses its own"):
            expertd.local_daemon(f"--socket={folder}/mine")
        assert os.listdir(folder) == []


def test_a_missing_program_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(expertd._native, "PATH", str(tmp_path / "lib" / "libexpertd.so"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(expertd.UnsupportedError, match="expertd is neither in .* nor on the PATH"):
        expertd.local_daemon()
