"""Fetching a daemon's /metrics, past any proxy that the environment names."""

import re
import urllib.request

from harness.daemon import TIMEOUT


def metrics_address(daemon):
    return re.search(r"metrics: http://(\S+)/metrics", daemon.log())[1]


def fetch(address, path, data=None, timeout=TIMEOUT):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}", data, timeout) as response:
        return response.read().decode()


def metrics_text(daemon, timeout=TIMEOUT):
    return fetch(metrics_address(daemon), "/metrics", timeout=timeout)
