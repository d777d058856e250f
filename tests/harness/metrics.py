"""Fetching a daemon's /metrics, past any proxy that the environment names."""

import re
import subprocess
import sys
import urllib.request

from harness.daemon import TIMEOUT


def metrics_address(daemon):
    return re.search(r"metrics: http://(\S+)/metrics", daemon.log())[1]


def fetch(address, path, data=None, timeout=TIMEOUT):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}", data, timeout) as response:
        return response.read().decode()


def metrics_text(daemon, timeout=TIMEOUT):
    address = metrics_address(daemon)
    if not daemon.inside:
        return fetch(address, "/metrics", timeout=timeout)
    script = f"from harness.metrics import fetch; print(fetch({address!r}, '/metrics'))"
    command = [*daemon.inside, sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, timeout=timeout)
