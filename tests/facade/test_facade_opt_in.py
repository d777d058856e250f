"""`import deep_ep` finds the facade only when asked to, and then in worker processes too."""

import os
import signal
import subprocess
import sys
from importlib.machinery import PathFinder
from types import ModuleType

import pytest

from expertd import deep_ep
from expertd.deep_ep.__main__ import main
from harness.rank import fails

WORKER = """
import importlib.util
assert importlib.util.find_spec("deep_ep")
import deep_ep, expertd.deep_ep, torch
from deep_ep import Buffer, Config, ElasticBuffer
from deep_ep.utils import EventHandle, EventOverlap
assert deep_ep is expertd.deep_ep and EventOverlap is deep_ep.EventOverlap
assert importlib.util.find_spec("deep_ep") and not torch.cuda.is_initialized()
print(Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256) > 0, flush=True)
"""


@pytest.fixture
def real(tmp_path, monkeypatch):
    """Another package of that name, first on the path."""
    (tmp_path / "deep_ep").mkdir()
    (tmp_path / "deep_ep" / "__init__.py").write_text("raise ImportError('the real one')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("EXPERTD_SOCKET", str(tmp_path / "nobody"))
    return str(tmp_path / "deep_ep" / "__init__.py")


def test_a_real_deep_ep_wins_until_install_is_called(real, capsys):
    assert PathFinder.find_spec("deep_ep").origin == real
    deep_ep.install()
    deep_ep.install()
    assert main(["--path"]) == 0
    folder = capsys.readouterr().out.strip()
    assert PathFinder.find_spec("deep_ep").origin == os.path.join(folder, "deep_ep.py")
    inherited = os.environ["PYTHONPATH"].split(os.pathsep)
    assert inherited[0] == folder and inherited.count(folder) == sys.path.count(folder) == 1


def test_install_does_not_replace_one_that_is_imported(real, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_ep", ModuleType("deep_ep"))
    with fails("busy", "imported already"):
        deep_ep.install()


def test_the_workers_of_a_command_import_it_without_a_daemon(real):
    parent = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    command = [sys.executable, "-c", parent, "-c", WORKER]
    result = subprocess.run(
        [sys.executable, "-m", "expertd.deep_ep", *command], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr


def test_a_command_dies_of_a_broken_pipe_as_it_would_from_a_shell():
    command = [sys.executable, "-m", "expertd.deep_ep", "sh", "-c", "kill -PIPE $$"]
    assert subprocess.run(command).returncode == -signal.SIGPIPE


def test_a_missing_command_is_named(real, tmp_path, capsys):
    assert main([]) == 2 and "Usage" in capsys.readouterr().err
    assert main([str(tmp_path / "absent")]) == 127 and "absent" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN
