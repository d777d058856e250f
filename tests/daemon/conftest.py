import tempfile
from pathlib import Path

import pytest
from daemon_tools import channel_to


@pytest.fixture
def folder():
    """Shorter than tmp_path, because a socket's path must fit in 108 bytes."""
    with tempfile.TemporaryDirectory(prefix="xpd-") as name:
        yield Path(name)


@pytest.fixture
def own(folder):
    """Flags that keep a daemon off the default socket and port."""
    return ["--socket", folder / "s", "--listen", "127.0.0.1:0"]


@pytest.fixture
def channel(daemon):
    with channel_to(daemon.address) as opened:
        yield opened
