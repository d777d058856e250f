"""The comparison with bare streams runs."""

import json
import subprocess
import sys

from harness.build import ROOT


def test_compare_tcp_reports_each_transport():
    script = ROOT / "tests" / "baselines" / "compare_tcp.py"
    flags = "--rounds 1 --streams 2 --mib 1 --tokens 1".split()
    lines = subprocess.check_output([sys.executable, script, *flags], timeout=240).splitlines()
    rates = {each["transport"]: each["link_gb_s"] for each in map(json.loads, lines)}
    assert list(rates) == ["bare_tcp", "stream", "ucx", "bare_tls", "stream_tls"]
    assert all(rate > 0 for rate in rates.values())
