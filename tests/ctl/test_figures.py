"""The programs behind the figures on links, growth and scale, and what the docs take from them."""

import json
import subprocess
import sys

import numpy as np
import pytest

from baselines import chart, scale_model
from baselines.traffic import Spread
from harness.build import ROOT
from harness.network import Unavailable, private_network


def figures(script, flags):
    command = [sys.executable, ROOT / "tests" / "baselines" / script, *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_chart_and_the_model_in_the_docs_are_current():
    assert (ROOT / "docs" / "decode.svg").read_text() == chart.chart()
    assert scale_model.table() in (ROOT / "docs" / "performance.md").read_text()


def test_the_expected_rows_are_those_of_random_routing():
    ids = np.random.default_rng(0).random((20_000, 256)).argsort()[:, :8]
    spread = Spread(ranks=32, nodes=4, tokens=len(ids))

    def remote(experts_each):
        return sum(len(set(token[token >= 64] // experts_each)) for token in ids)

    assert remote(8) == pytest.approx(spread.rows_by_rank(), rel=0.01)
    assert remote(64) == pytest.approx(spread.rows_by_node(), rel=0.01)


@pytest.fixture
def limits_links():
    with private_network(1) as network:
        try:
            network.hosts[0].run("tc qdisc add dev eth0 root tbf rate 1gbit burst 1m limit 1m")
        except Unavailable:
            pytest.skip("this kernel cannot limit a link's rate")


def test_the_model_is_checked_against_a_run(limits_links):
    report = figures("scale_model.py", "--check 5 --rounds 1 --replays 1 --sets 1 --pairs 1")
    assert min(report["measured_ms"], report["measured_folding_ms"]) > 0


def test_compare_link_reports_a_share(limits_links):
    report = figures("compare_link.py", "--tokens 32 --rounds 1 --sets 1 --pairs 1")
    assert report["share"] == pytest.approx(report["prefill_gb_s"] / report["link_gb_s"])


def test_growth_reports_a_cell():
    report = figures("growth.py", "--ranks 2 --tokens 16 --replays 2")
    assert (report["ranks"], report["moved_mib"]) == (2, 3.9)
    assert report["touched_mib"] <= report["reserved_mib"]


def test_network_steps_reports_each_step():
    report = figures("network_steps.py", "--tokens 32 --replays 1")
    for steps in report["dispatch"], report["combine"]:
        assert all(steps[step] > 0 for step in ("publish", "in flight", "collect"))


def test_the_pools_benchmarks_report_their_figures():
    assert figures("pool_pair.py", "--tokens 2 --hidden 64 --replays 2")["2"]["pool"] > 0
    report = figures("pool_load.py", "growth --clients 2 --rounds 1 --seconds 0.3")
    assert report["busy_2_calls_a_second"] > 0 < report["paced_2_server_mib"]
