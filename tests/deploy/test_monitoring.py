"""The alert rules and the dashboard, against promtool and what real daemons export."""

import json
import re
from pathlib import Path

import pytest
from deploy_tools import CHART, PATIENCE, run, yaml

from harness.build import ROOT, preload
from harness.certificates import Authority
from harness.experts import connect
from harness.happenings import stalled
from harness.metrics import metrics_text
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape

CASES = Path(__file__).with_name("alert_cases.yaml")
(GROUP,) = yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"] for rule in GROUP["rules"] if "alert" in rule}
DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]


@pytest.fixture
def exported(pool, tmp_path):
    """The series of a daemon with TLS, a quota, a NIC, a peer, a pool and a stalled group."""
    counters = tmp_path / "ports/1/hw_counters"
    counters.mkdir(parents=True)
    (counters / "np_ecn_marked_roce_packets").write_text("1\n")
    env = preload("verbs", MOCK_VERBS=f"mlx5_0 sysfs={tmp_path}")
    env |= Authority(tmp_path / "ca").daemon().env
    flags = ("--metrics-listen", "127.0.0.1:0", "--tenants", "name=default memory=1GiB")
    cluster = pool.daemon(*flags, "--stall-after", "50ms", "--grace-period", "5m", nodes=2, env=env)
    ranks = pool.team(CPU, 2, cluster).join(Shape(2))
    ranks.round()

    def scrape():
        text = metrics_text(cluster[0])
        late = ("stall_seconds{", "round_trip_seconds{", "seconds_count{", "recent_rows_max{")
        return all(name in text for name in late) and re.findall(r"^(expertd_.*) \S+$", text, re.M)

    with stalled(ranks, 1), connect(cluster[0]):
        return until(scrape, "the stall shows", PATIENCE)


def kind_of(series):
    """Its name and the daemon's own labels."""
    labels = set(re.findall(r'(\w+)="', series)) - {"job", "instance", "pod"}
    return series.partition("{")[0], frozenset(labels)


def test_the_rules_fire_when_they_should_and_only_then():
    assert "SUCCESS" in run("promtool", "test", "rules", CASES)
    checks = [
        c for case in yaml.safe_load(CASES.read_text())["tests"] for c in case["alert_rule_test"]
    ]
    for fires in (True, False):
        assert {c["alertname"] for c in checks if ("exp_alerts" in c) == fires} == ALERTS


def test_the_manual_says_what_to_do_for_each_alert():
    manual = (ROOT / "docs/deployment.md").read_text()
    assert set(re.findall(r"^\| `(Expertd\w+)` \|", manual, re.M)) == ALERTS


def test_the_dashboard_and_the_rules_use_what_the_daemon_exports(exported, tmp_path):
    kinds = set(map(kind_of, exported))
    expressions = [*QUERIES, *(rule["expr"] for rule in GROUP["rules"])]
    expressions += [variable["query"] for variable in DASHBOARD["templating"]["list"]]
    used = set(re.findall(r"(?<!:)\bexpertd_\w+", " ".join(expressions)))
    assert len(used) > 15 and used <= {name for name, _ in kinds}

    cases = yaml.safe_load(CASES.read_text())["tests"]
    made_up = {kind_of(each["series"]) for case in cases for each in case["input_series"]}
    assert made_up - {("up", frozenset())} <= kinds

    # With the daemon's real labels, every panel has something to draw.
    def scraped(series):
        name, _, labels = series.partition("{")
        return f'{name}{{job="expertd",instance="a",{labels or "}"}'

    def filled(query):
        query = query.removesuffix(" or vector(0)")  # That would draw whatever came before it.
        return re.sub(r"\$(job|node|group)", ".*", query).replace("$__rate_interval", "5m")

    one = [{"labels": "{}", "value": 1}]
    case = {
        "interval": "1m",
        "input_series": [{"series": scraped(each), "values": "1+1x5"} for each in exported],
        "promql_expr_test": [
            {"expr": f"count({filled(query)}) > bool 0", "eval_time": "5m", "exp_samples": one}
            for query in QUERIES
        ],
    }
    (tmp_path / "panels.json").write_text(json.dumps({"tests": [case]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "panels.json")
