"""A daemon takes only a socket and a port that nobody else holds."""

import contextlib
import os
import socket

import pytest
from daemon_tools import address_once_ready, connect, is_healthy, launched, run


def refusal(path, address="127.0.0.1:0"):
    result = run("expertd", "--socket", path, "--listen", address)
    assert result.returncode == 1, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def files_in(folder):
    return {path.name: path.lstat().st_ino for path in folder.iterdir()}


def test_a_held_socket_is_refused_and_left_alone(daemon):
    before = files_in(daemon.directory)
    assert f"{daemon.socket} is in use by another daemon" in refusal(daemon.socket)
    assert files_in(daemon.directory) == before
    connect(daemon.socket).close()


def test_a_held_socket_is_refused_after_its_lock_was_deleted(daemon):
    os.unlink(daemon.socket + ".lock")
    assert "is in use" in refusal(daemon.socket)
    connect(daemon.socket).close()


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_another_programs_socket_is_refused(folder, kind):
    with socket.socket(socket.AF_UNIX, kind) as other:
        other.bind(str(folder / "s"))
        if kind == socket.SOCK_STREAM:
            other.listen()
        before = files_in(folder)
        assert "in use by another process" in refusal(folder / "s")
        assert files_in(folder) == before


@pytest.mark.parametrize("kind", ["file", "folder", "link"])
def test_what_is_no_socket_is_never_removed(folder, kind):
    path = folder / "s"
    {"file": path.touch, "folder": path.mkdir, "link": lambda: path.symlink_to("gone")}[kind]()
    before = files_in(folder)
    assert f"{path} exists and is not a socket" in refusal(path)
    assert files_in(folder) == before


def test_a_killed_daemons_socket_and_port_are_taken_over(folder, own):
    with launched(*own) as first:
        address = address_once_ready(first)
        assert is_healthy(address)
    assert (folder / "s").is_socket()
    with launched("--socket", folder / "s", "--listen", address) as second:
        assert address_once_ready(second) == address
        connect(folder / "s").close()


def test_one_of_many_daemons_started_at_once_wins(folder, own):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(folder / "s"))
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(launched(*own)) for _ in range(8)]
        assert sum(address_once_ready(process) is not None for process in processes) == 1
        connect(folder / "s").close()


def test_missing_folders_are_made(folder):
    path = folder / "a b" / "c" / "s"
    with launched("--socket", path, "--listen", "127.0.0.1:0") as process:
        assert address_once_ready(process)
        connect(path).close()


def test_unusable_paths_are_explained(folder):
    (folder / "file").touch()
    assert "Not a directory" in refusal(folder / "file" / "sub" / "s")
    assert "1 to 107 bytes" in refusal(folder / ("s" * 108))
    assert "names a folder" in refusal(f"{folder}/")
    assert list(files_in(folder)) == ["file"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", ""])
def test_a_held_port_is_refused(daemon, folder, host):
    port = daemon.address.split(":")[1]
    assert f":{port}: the port is in use" in refusal(folder / "s", f"{host}:{port}")
    assert files_in(folder) == {}
    assert is_healthy(daemon.address)


def test_a_port_held_for_sharing_is_refused(folder):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        assert "the port is in use" in refusal(folder / "s", other.getsockname()[1])
