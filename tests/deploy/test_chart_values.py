"""What the chart makes of its values, good and bad."""

import json
import re

import pytest
from deploy_tools import CHART, DEPLOY, as_started, attempt, pod_of, render, run, yaml

from harness.build import ROOT

FIELDS = {"spec.nodeName": "node", "status.podIP": "192.0.2.1"}
RDMA = {"rdma": {"enabled": True, "resources": {"rdma/shared": 1}}}
ODD = 'a: "b" #{{c}} $(POD_IP) $$ \\ é\n- d'


def daemon_of(values, *flags):
    (container,) = pod_of(render(values, *flags)["DaemonSet"])["containers"]
    return container


def test_helm_finds_nothing_to_lint():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART)


def test_the_chart_and_the_examples_have_the_daemon_s_version():
    version = re.search(r'XPD_VERSION "(.*)"', (ROOT / "include/expertd.h").read_text())[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    examples = "".join(path.read_text() for path in (DEPLOY / "examples").iterdir())
    assert set(re.findall(r"image: expertd:(\S+)", examples)) == {version}


def test_the_schema_names_every_wrong_field():
    wrong = {
        "gracePeriod": "soon",
        "hostDirectory": "run/expertd",
        "image.repository": "expertd:1",
        "image.tag": "a b",
        "gpu.path": "fast",
        "gpu.enabled": "maybe",
        "ports.grpc": 70000,
        "rdma.serviceLevel": 16,
        "resources.limits.memory": "8GB",
        "sizing.pollers": -1,
        "tenants.chat.groups": 0,
        "tenants.chat.users": "1000; name=more",
        "tenants.chat.gpus": "0",
        "tls.mode": "off",
        "update.maxUnavailable": 0,
        "nodeSelector.pool": "a b",
    }
    unknown = ["gracePeriods", "tls.secret", "tenants.chat.quota", "tenants.a b"]
    flags = [f"--set={key}={value}" for key, value in (wrong | dict.fromkeys(unknown, 1)).items()]
    result = attempt("helm", "template", CHART, *flags)
    assert result.returncode
    for key in wrong:
        assert f"'/{key.replace('.', '/')}'" in result.stderr
    for key in unknown:
        assert f"'{key.split('.')[-1]}'" in result.stderr


@pytest.mark.parametrize(
    ("setting", "field"),
    [
        ("gracePeriod=10s", "gracePeriod"),
        ("gracePeriod=1h1s", "gracePeriod"),
        ("ports.health=7410", "ports.health"),
        ("tls.mode=secret", "tls.secretName"),
        ("tls.secretName=own", "tls.mode"),
        ("tls.issuerRef.name=own", "tls.issuerRef"),
        ("rdma.enabled=true", "rdma.resources"),
        (r"resources.limits.nvidia\.com/gpu=1", "resources.limits"),
        ("resources.limits.memory=2Gi", "resources.limits.memory"),
        ("tenants.chat.memory=8", "tenants.chat.memory"),
        (",".join(f"tenants.t{n}.groups=1" for n in range(64)), "tenants has 65"),
    ],
    ids=lambda text: text[:30],
)
def test_values_that_cannot_work_are_named(setting, field):
    result = attempt("helm", "template", CHART, "--set", setting)
    assert result.returncode and field in result.stderr


def test_a_tag_that_yaml_would_change_is_refused():
    result = attempt("helm", "template", CHART, "--values", "-", text="image: {tag: 1.0}")
    assert result.returncode and "image.tag needs quotes" in result.stderr


def test_values_are_taken_as_people_type_them():
    tenants = {
        "a": {"memory": "1.5 GiB", "users": [1000660000, "0"]},
        "b": {"memory": "2G", "users": "1, 2"},
        "c": {"memory": 4294967296, "users": 0},
        "no": None,
    }
    values = {"tenants": tenants, "gracePeriod": "1m 30s", "sizing": {"hostWindows": "0.5Gi"}}
    values |= {"image": {"tag": 20270101}, "netDevices": "mlx5_0, eth1"}
    daemon = daemon_of(values, "--set=rdma.gidIndex=0,sizing.pollers=8")
    assert daemon["image"] == "expertd:20270101"
    assert daemon["resources"] == {"requests": {"cpu": 9, "memory": "1536Mi"}}
    assert {"--grace-period=90s", "--gid-index=0", "--net-devices=mlx5_0, eth1"} <= {
        *daemon["args"]
    }
    (listed,) = (arg for arg in daemon["args"] if arg.startswith("--tenants="))
    assert re.sub(r" socket=\S+", "", listed).removeprefix("--tenants=").split("; ") == [
        "name=a memory=1610612736 users=1000660000,0",
        "name=b memory=2000000000 users=1, 2",
        "name=c memory=4294967296 users=0",
        "name=default users=any",
        "name=no users=any",
    ]


def test_text_stays_text():
    values = {
        "extraArgs": ["--node", ODD],
        "hostDirectory": f"/{ODD}/",
        "podAnnotations": {"a": ODD},
    }
    flags = "--set=nodeSelector.gpu=true,podLabels.n=1,extraEnv[0].name=N,extraEnv[0].value=2"
    daemons = render(values, flags)["DaemonSet"]
    pod, metadata = pod_of(daemons), daemons["spec"]["template"]["metadata"]
    words, variables = as_started(pod["containers"][0], FIELDS)
    assert (words[-1], variables["N"]) == (ODD, "2")
    assert pod["volumes"][0]["hostPath"]["path"] == f"/{ODD}/default"
    assert (metadata["annotations"]["a"], metadata["labels"]["n"]) == (ODD, "1")
    assert pod["nodeSelector"] == {"gpu": "true"}


@pytest.mark.parametrize("release", ["1.expertd", "a" * 53])
def test_any_release_s_name_gives_a_service_s(release):
    name = render({"tls": {"mode": "insecure"}}, release=release)["Service"]["metadata"]["name"]
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", name)


@pytest.mark.parametrize(("values", "added"), [({}, []), (RDMA, ["IPC_LOCK"])], ids=["tcp", "rdma"])
def test_the_daemon_sees_every_gpu_takes_none_and_has_few_rights(values, added):
    pod = pod_of(render(values)["DaemonSet"])
    assert not re.search(r'"(privileged|hostPID|hostIPC|hostNetwork)"', json.dumps(pod))
    (daemon,) = pod["containers"]
    rights = daemon["securityContext"]
    assert rights["runAsNonRoot"] and rights["readOnlyRootFilesystem"]
    assert (rights["capabilities"]["drop"], rights["capabilities"].get("add", [])) == (
        ["ALL"],
        added,
    )
    words, variables = as_started(daemon, FIELDS)
    assert variables["NVIDIA_VISIBLE_DEVICES"] == "all" and "--require-gpu" in words
    assert ("--require-rdma" in words) == bool(added)
    assert daemon["resources"].get("limits") == ({"rdma/shared": 1} if added else None)
    assert "nvidia.com/gpu" not in daemon["resources"]["requests"]


def test_the_policy_opens_no_port_to_everyone():
    closed = render({"networkPolicy": {"scrapers": []}})
    own = {"podSelector": closed["DaemonSet"]["spec"]["selector"]}
    assert closed["NetworkPolicy"]["spec"]["ingress"] == [{"from": [own]}]
    readers = [{"ipBlock": {"cidr": "192.0.2.0/24"}}]
    _, *rules = render({"networkPolicy": {"readers": readers}})["NetworkPolicy"]["spec"]["ingress"]
    assert [rule["ports"] for rule in rules] == [[{"port": 7410}], [{"port": 7411}]]
    assert rules[0]["from"] == readers


def test_the_dashboard_and_the_rules_arrive_whole():
    objects = render({"dashboard": {"enabled": True}, "prometheusRule": {"enabled": True}})
    folder = CHART / "monitoring"
    assert objects["ConfigMap"]["data"] == {"expertd.json": (folder / "dashboard.json").read_text()}
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((folder / "alerts.yaml").read_text())


@pytest.mark.parametrize(
    ("values", "cores"), [({}, 9), ({"netDevices": "a, b, c"}, 4), ({"sizing": {"pollers": 0}}, 1)]
)
def test_with_rdma_each_shipper_gets_a_core(values, cores):
    values |= {"rdma": {"enabled": True, "resources": {"rdma/shared": 1}}}
    assert daemon_of(values)["resources"]["requests"]["cpu"] == cores
