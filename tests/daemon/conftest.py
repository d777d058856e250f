import pytest
from daemon_tools import channel_to


@pytest.fixture
def own(folder):
    """Flags that keep a daemon off the default socket and port."""
    return ["--socket", folder / "s", "--listen", "127.0.0.1:0"]


@pytest.fixture
def channel(daemon):
    with channel_to(daemon.address) as opened:
        yield opened
